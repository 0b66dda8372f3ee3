"""`torch.compile` of each layer, or of the whole model."""

import shardopt
import torch
from both import DEVICE, WIDTH, Net, ordinary, same_as_plain
from ranks import run
from torch._dynamo.testing import CompileCounterWithBackend

ALL_STAGES = [{"stage": stage} for stage in range(4)]


def train_compiled(on, whole, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    model = called = Net()
    optimizer = on.shard(model)
    if whole:
        called = torch.compile(model, backend=counter)
    for layer in () if whole else model.layers:
        layer.compile(backend=counter, **options)
    on.train(called, optimizer, range(2))
    graphs = counter.frame_count
    with torch.compiler.set_stance("fail_on_recompile"):
        on.train(called, optimizer, range(2, 4))
    operators = [str(node.target) for graph in counter.graphs for node in graph.graph.nodes]
    assert any("tanh" in each for each in operators)
    return [each.detach() for each in model.parameters()], graphs


@same_as_plain(settings=ALL_STAGES)
def test_equal_layers_share_one_graph(on):
    weights, graphs = train_compiled(on, whole=False)
    assert graphs == 1
    return weights


@same_as_plain(settings=ALL_STAGES)
def test_the_whole_model(on):
    return train_compiled(on, whole=True)[0]


@same_as_plain(precision="bf16", tolerance=1e-3, settings=ALL_STAGES[2:], cases=[(0,), (1,)])
def test_in_bf16(on, whole):
    return train_compiled(on, whole)[0]


@same_as_plain(settings=ALL_STAGES[3:])
def test_a_forward_method_is_one_full_graph_and_may_be_compiled_first(on):
    torch.compiler.reset()
    model = Net()
    for layer in model.layers:
        layer.forward = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
    model.layers[1] = torch.compile(model.layers[1], backend="aot_eager")
    return on.train(model, on.shard(model))


def gradients_by_inductor(_, is_sharded):
    model = Net()
    if is_sharded:
        shardopt.shard(model, stage=3, precision="bf16", units=["layers.*"], device=DEVICE)
    for layer in model.layers:
        layer.compile()
    with torch.autocast(DEVICE, torch.bfloat16):
        model(torch.ones(2, WIDTH, device=DEVICE)).sum().backward()
    return ordinary([each.grad for each in model.parameters()])


def test_inductor_does_not_take_an_unsharded_models_kernels_from_its_cache(tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    wanted, got = (run(1, gradients_by_inductor, each, variables=cache) for each in (False, True))
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.02)
