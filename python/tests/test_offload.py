"""State on a disk, and weights that travel in 8 bits."""

import os
import signal

import pytest
import shardopt
import torch
from ranks import outcomes, run
from torch import nn
from toy import ADAM, Block, Toy, assert_close, masters, train, train_plainly, weights


def on_disk(rank, folder):
    plain = Toy()
    plain.blocks[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    train_plainly([optimizer], plain, range(2), 2)
    plain.requires_grad_().embed.weight.data.mul_(0.5)
    train_plainly([optimizer], plain, range(2, 4), 2)
    nvme = {"device": "nvme", "nvme_path": str(folder), "ratio": 0.6}
    config = {"zero_optimization": {"stage": 2, "offload_optimizer": nvme}, "gradient_clipping": 0}
    for options in [
        {"stage": 1, "offload": "disk", "offload_path": folder},
        {"stage": 3, "offload": "disk-all", "offload_path": folder},
        {"config": config},
    ]:
        model = Toy()
        model.blocks[0].requires_grad_(False)
        own = torch.optim.AdamW(model.parameters(), **ADAM)
        opt = shardopt.shard(model, units=[Block], optimizer=own, **options)
        train(opt, model, range(2))
        model.requires_grad_().embed.weight.data.mul_(0.5)  # The state moves to a new file.
        train(opt, model, range(2, 4))
        assert opt.memory().disk_bytes > 0
        if rank == 1:
            assert_close(dict(model.named_parameters()), dict(plain.named_parameters()))
            moment = own.state[model.blocks[2].up.weight]["exp_avg"]
            assert_close(moment, optimizer.state[plain.blocks[2].up.weight]["exp_avg"])
        assert_close(masters(opt, model), weights(plain))


def test_state_on_a_disk_trains_as_pytorch_does(tmp_path):
    run(2, on_disk, tmp_path)


def killed(_, folder):
    opt = shardopt.shard(model := Toy(), offload="disk", offload_path=folder)
    train(opt, model, range(1))
    opt.synchronize()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_leaves_no_file(tmp_path):
    assert outcomes(1, killed, tmp_path / "state") == [None]
    assert list((tmp_path / "state").iterdir()) == []


def test_an_optimizer_whose_state_cannot_go_to_the_disk_says_so(tmp_path):
    model = Toy()
    optimizer = torch.optim.Adafactor(model.parameters())
    with pytest.warns(UserWarning, match="Adafactor runs its own step, so its state stays"):
        shardopt.shard(model, optimizer=optimizer, offload="disk", offload_path=tmp_path)


def in_8_bits(weight):
    """As the docs give it."""
    flat = weight.detach().bfloat16().float().flatten()
    runs = nn.functional.pad(flat, (0, -len(flat) % 64)).view(-1, 64)
    scales = runs.abs().amax(1, keepdim=True) / 126
    return ((runs / scales).round() * scales).flatten()[: len(flat)].view(weight.shape).bfloat16()


def quantized(_, is_cast):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(70, 33), nn.LayerNorm(33), nn.Linear(33, 5)).to(dtype)

    dtype = torch.bfloat16 if is_cast else torch.float32
    model, rounded, exact = make(), make(), make()
    zero = {"stage": 3, "zero_quantized_weights": True}
    options = {"config": {"zero_optimization": zero}} if is_cast else {"stage": 3, "gather": "int8"}
    opt = shardopt.shard(model, precision="bf16", **options)
    for param in (rounded[0].weight, rounded[2].weight):
        param.data.copy_(in_8_bits(param))
    x = torch.randn(4, 70).to(opt.device, dtype)
    with torch.autocast(opt.device.type, torch.bfloat16):
        wanted = rounded.to(opt.device)(x)
        assert not torch.equal(wanted, exact.to(opt.device)(x))
    assert_close(model(x), wanted, 0)
    assert_close(model.state_dict(), exact.state_dict(), 0)


@pytest.mark.parametrize(("ranks", "is_cast"), [(1, True), (2, True), (3, False)])
def test_8_bit_gathers_round_what_the_model_computes_with_and_nothing_else(ranks, is_cast):
    run(ranks, quantized, is_cast)


def test_8_bit_gathers_that_would_round_nothing_say_so():
    with pytest.warns(UserWarning, match="8-bit gathers have no effect"):
        shardopt.shard(nn.LayerNorm(8), stage=3, precision="bf16", gather="int8")
