import os

is_on_gpu = os.environ.get("KILN_TEST_PLATFORM") == "kiln_cuda"
os.environ["JAX_PLATFORMS"] = "kiln_cuda,kiln" if is_on_gpu else "kiln"
os.environ["JAX_NUM_CPU_DEVICES"] = os.environ["EMULATED_GPUS"] = "4"
os.environ["KILN_VERIFY"] = "1"
os.environ["KILN_CALIBRATION"] = "none"
