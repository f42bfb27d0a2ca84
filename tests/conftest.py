import os

os.environ["JAX_PLATFORMS"] = os.environ.get("KILN_TEST_PLATFORM", "kiln")
os.environ["JAX_NUM_CPU_DEVICES"] = os.environ["EMULATED_GPUS"] = "4"
os.environ["KILN_VERIFY"] = "1"
