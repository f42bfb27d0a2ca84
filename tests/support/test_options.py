import pytest

from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.options import Options


def test_compiler_options_override_the_environment(monkeypatch):
    monkeypatch.setenv("KILN_DUMP", "from-environment")
    monkeypatch.setenv("KILN_NUM_THREADS", "3")
    options = Options.read({"kiln_dump": "given", "kiln_verify": False, "xla_dump_to": "ignored"})
    assert (options.dump, options.verify, options.num_threads) == ("given", False, 3)


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(InvalidArgument, match="Did you mean 'kiln_dump'"):
        Options.read({"kiln_dunp": "x"})


@pytest.mark.parametrize(
    "name, text", [("KILN_NUM_THREADS", "-1"), ("KILN_VERIFY", "maybe"), ("KILN_CPU", "z80")]
)
def test_a_bad_value_is_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(InvalidArgument, match=f"{name} is '{text}'"):
        Options.read()
