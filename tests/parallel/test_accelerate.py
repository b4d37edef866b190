"""A split model in Trainer, under Accelerate's FSDP2 with its usual options, against one process."""

import itertools
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import flatparam as fp
from flatparam.transformers import DeltaCheckpoints
from tests.helpers import assert_identical
from tests.integration.test_fine_tuning import ROWS, Reselect, build
from tests.launch import on_ranks

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("accelerate")]
SELECTORS = [fp.select("*.down_proj.weight")[:, :2]]
CASES = list(itertools.product(["fixed", "changing"], ["cpu_ram_efficient_loading", "activation_checkpointing"]))


def use_fsdp(run, option):
    """Accelerate offers FSDP2 on accelerators alone, so its choice is made by hand."""
    import accelerate

    options = {option: True}
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **options
    )
    plugin.set_state_dict_type("SHARDED_STATE_DICT")
    run.accelerator.state.distributed_type, run.accelerator.state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    run.is_fsdp_enabled = True


def train(folder, selection, option, checkpoint=None):
    model, extras, is_sharded = build("llama")[0], {}, dist.is_initialized()
    model.config.use_cache = False
    if (
        option == "cpu_ram_efficient_loading" and is_sharded and dist.get_rank()
    ):  # only the first rank reads the weights
        torch._foreach_zero_([weight.data for weight in model.parameters()])
    if selection == "fixed":
        fp.split(model, SELECTORS, "model.norm", fp.select("model.embed_tokens.weight")[3:5])
    else:
        optimizer = fp.MaskedOptimizer(model, torch.optim.AdamW, [SELECTORS], lr=0.01)
        extras = {"optimizers": (optimizer, None), "callbacks": [Reselect(optimizer)]}
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01, "max_grad_norm": 0}
    options |= {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2 if is_sharded else 4}
    rows = [ROWS[0]] * 12
    run = DeltaCheckpoints(model, transformers.TrainingArguments(folder, **options), train_dataset=rows, **extras)
    if is_sharded:
        use_fsdp(run, option)
    run.train(resume_from_checkpoint=checkpoint)
    run.save_model()
    run.accelerator.wait_for_everyone()
    run.accelerator.state._reset_state()
    fp.load_delta(base := build("llama")[0], load_file(folder / "delta.safetensors"))
    return dict(base.state_dict())


def main(folder):
    import torch.distributed.fsdp as fsdp

    rank, mesh = str(dist.get_rank()), dist.init_device_mesh("cpu", (2,))
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    fully_shard = fsdp.fully_shard
    fsdp.fully_shard = lambda module, **options: fully_shard(module, **options | {"mesh": mesh})
    results = {}
    for case in CASES:
        own = folder / " ".join(case)
        run = partial(train, own, *case)
        results[" ".join(case)] = run(), run(str(own / "checkpoint-2"))
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks("tests.parallel.test_accelerate", 2, tmp_path_factory.mktemp("accelerate"))


@pytest.mark.parametrize(("selection", "option"), CASES)
def test_it_trains_as_one_process_and_resumes_bit_for_bit(ranks, selection, option, tmp_path):
    whole, resumed = ranks[0][f"{selection} {option}"]
    assert_identical(resumed, whole)
    assert_close(whole, train(tmp_path, selection, option), rtol=0, atol=1e-5)
