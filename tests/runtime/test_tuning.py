import ast
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxlm
from jaxlm.neural import softmax
from jaxlm.ngram import columns
from jaxlm.runtime import tuning


def test_the_device_the_variable_and_the_context_choose_in_turn(on_cpu, monkeypatch):
    assert tuning.current() is tuning.CPU
    monkeypatch.setenv("JAXLM_TUNING", "gpu")
    assert tuning.current() is tuning.H100
    with tuning.using(small := tuning.accelerator(1 << 32)), ThreadPoolExecutor(1) as pool:
        assert tuning.current() is small
        assert pool.submit(tuning.carried(tuning.current)).result() is small
    monkeypatch.setenv("JAXLM_TUNING", "fast")
    with pytest.raises(jaxlm.InputError, match="JAXLM_TUNING is 'fast'; choose one of cpu, gpu"):
        tuning.current()


def test_a_jitted_function_follows_the_record():
    function, found = jax.jit(columns.cumulative), []
    for record in tuning.CPU, tuning.H100, tuning.CPU:
        with tuning.using(record):
            found.append("while" in function.lower(jnp.arange(9)).as_text())
    assert found == [True, False, True]


@pytest.mark.parametrize(("gigabytes", "whole"), [(6, False), (30, True), (106, True)])
def test_only_a_small_card_makes_the_large_networks_logits_in_blocks(gigabytes, whole):
    with tuning.using(tuning.accelerator(gigabytes * 10**9)):
        assert (softmax.block_width(16_384, 32_768) == 32_768) == whole


def test_no_other_module_branches_on_the_platform_to_choose_an_algorithm():
    """These name a device to the user, find one, or ask one for its memory."""
    allowed = {"tuning.py", "devices.py", "sharding.py", "startup.py", "job.py", "checkpoint.py"}
    asking = {
        path.name
        for path in Path(jaxlm.__file__).parent.rglob("*.py")
        if path.parent.name != "bench"  # which records the platform, and sizes its work for it
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr in ("platform", "platform_dependent", "default_backend")
        and ast.unparse(node) != "sys.platform"
    }
    assert asking == allowed
