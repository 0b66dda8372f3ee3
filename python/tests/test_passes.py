"""What a model does in its forward and backward passes works as in plain PyTorch."""

import dataclasses

import pytest
import shardopt
import torch
from both import DEVICE, WIDTH, Layer, Net, adamw, same_as_plain, values
from ranks import outcomes
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@same_as_plain
def test_a_gradient_penalty(on):
    model = Net()
    optimizer = on.shard(model)
    for step in range(3):
        x = on.batch(step).requires_grad_()
        out = model(x).square().mean()
        (slope,) = torch.autograd.grad(out, x, create_graph=True)
        (out + 50 * slope.square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return values(model)


@same_as_plain
def test_gradients_of_weights_by_autograd_grad_and_a_hessian_product(on):
    model = Net()
    on.shard(model)
    params = list(model.parameters())
    first = torch.autograd.grad(on.loss(model, 0), params, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), params)
    return first, second, [each.grad is None for each in params]


@same_as_plain
def test_backward_into_some_inputs_only(on):
    model = Net()
    optimizer = on.shard(model)
    on.loss(model, 0).backward(inputs=[model.layers[1].up.weight, model.head.bias])
    optimizer.step()
    return values(model)


@same_as_plain
def test_two_backward_passes_through_one_graph(on):
    model = Net()
    optimizer = on.shard(model)
    out = model(on.batch(0))
    out[:, 0].sum().backward(retain_graph=True)
    out[:, 1].square().sum().backward()
    optimizer.step()
    return values(model)


@same_as_plain
def test_a_backward_pass_after_a_step_is_refused(on):
    model = Net()
    optimizer = on.shard(model)
    stale = on.loss(model, 0)
    on.train(model, optimizer, [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    optimizer.zero_grad()
    return True


@same_as_plain
def test_transforms_of_torch_func(on):
    model = Net()
    on.shard(model)
    x = on.batch(0)
    params = {name: each.detach() for name, each in model.named_parameters()}

    def loss(params, row):
        return functional_call(model, params, (row,)).square().sum()

    return (
        torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(params, x),
        torch.func.jacrev(model)(x[0]),
        torch.func.jvp(model, (x,), (x,)),
        torch.func.vmap(model)(x),
    )


@same_as_plain
def test_an_inner_step_of_meta_learning(on):
    model = Net()
    optimizer = on.shard(model)
    params = dict(model.named_parameters())
    inner = torch.autograd.grad(on.loss(model, 0), list(params.values()), create_graph=True)
    fast = {name: params[name] - 0.1 * each for name, each in zip(params, inner, strict=True)}
    functional_call(model, fast, (on.batch(1),)).square().mean().backward()
    optimizer.step()
    return values(model)


@same_as_plain
def test_the_users_own_hooks(on):
    model, seen = Net(), {}
    layer = model.layers[1]
    layer.register_forward_pre_hook(lambda module, x: x[0] * module.norm.weight.mean())
    optimizer = on.shard(model)
    layer.register_forward_hook(lambda module, _, out: out + module.down.bias.square())
    layer.up.register_forward_hook(lambda _, __, out: seen.update(inner=out))
    layer.register_full_backward_hook(lambda _, given, __: seen.update(slope=given[0]))
    layer.up.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.cpu().clone(), lambda x: x.to(DEVICE)
    ):
        loss = on.loss(model, 0) + seen["inner"].square().mean()
    loss.backward()
    optimizer.step()
    return values(model), seen


@same_as_plain
def test_a_loss_of_an_inner_activation_alone(on):
    model, seen = Net(), []
    optimizer = on.shard(model, adamw)
    model.layers[1].up.register_forward_hook(lambda _, __, out: seen.append(out))
    model(on.batch(0))
    seen[0].square().mean().backward()
    optimizer.step()
    return values(model)


class KeepsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, gradient.T @ ctx.saved_tensors[0]


class ByFunction(Layer):
    def forward(self, x):
        return x + self.down(KeepsWeight.apply(x, self.up.weight).tanh())


class CachesView(Layer):
    def forward(self, x):
        if "view" not in vars(self):
            self.view = self.up.weight.detach()[:WIDTH].T
        return super().forward(x) + x @ self.view


class Clamps(Layer):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            self.down.bias.mul_(0.9)
        self.norm.weight.data = self.norm.weight.data / self.norm.weight.data.max()
        return super().forward(x)


class InPlace(Layer):
    def forward(self, x):
        return x.add_(self.down(self.up(x.clone()).relu_()))


class Recomputed(Layer):
    def forward(self, x):
        x = checkpoint(super().forward, x, use_reentrant=True)
        return checkpoint(super().forward, x, use_reentrant=False)


class GradInForward(Layer):
    def forward(self, x):
        (force,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
        return x - 0.1 * force


class Parametrized(Layer):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.up)
        nn.utils.parametrizations.weight_norm(self.down)


class Attends(Layer):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2)
        self.cell = nn.GRU(WIDTH, WIDTH)

    def forward(self, x):
        return self.cell(self.attention(x, x, x)[0])[0] + x


UNUSUAL = (
    ByFunction,
    CachesView,
    Clamps,
    InPlace,
    Recomputed,
    GradInForward,
    Parametrized,
    Attends,
)


@same_as_plain(cases=[(each,) for each in UNUSUAL], tolerance=1e-4)
def test_an_unusual_layer(on, layer):
    model = Net(layer)
    return on.train(model, on.shard(model))


@dataclasses.dataclass
class Output:
    x: torch.Tensor
    bias: torch.Tensor


class Lends(Layer):
    def forward(self, x, notes):
        notes.append(x.square().mean())
        return Output(super().forward(x), self.down.bias[None])


class Borrows(Net):
    def forward(self, x):
        self.notes, x = [], self.first(x)
        for layer in self.layers:
            out = layer(x, self.notes)
            x = out.x * out.bias.cos() + functional.linear(x, self.layers[0].up.weight[:WIDTH])
        return self.head(x) + sum(self.notes)


@same_as_plain
def test_weights_used_outside_their_layer_and_an_argument_that_is_changed(on):
    model = Borrows(Lends)
    return on.train(model, on.shard(model)), model.notes


class Drops(Net):
    order = ()

    def forward(self, x):
        x = self.first(x)
        for index in self.order:
            x = self.layers[index](x)
        return self.head(x)


@same_as_plain
def test_each_rank_drops_other_layers(on):
    model = Drops()
    optimizer = on.shard(model, adamw)
    for step, orders in enumerate([((0, 2), (1, 2)), ((), (0,)), ((0, 1, 2), (0, 1))]):
        model.order = orders[on.rank]
        on.train(model, optimizer, [step])
    return values(model)


@same_as_plain
def test_layers_repeat_in_any_order(on):
    model = Drops()
    model.order = (2, 0, 0, 1, 2)
    return on.train(model, on.shard(model))


@same_as_plain
def test_parts_of_the_model_are_called_directly(on):
    model = Net()
    optimizer = on.shard(model)
    (
        on.loss(model, 0) + model.head(model.layers[1](model.layers[0].norm(on.batch(1)))).sum()
    ).backward()
    optimizer.step()
    with torch.inference_mode():
        return values(model), model(on.batch(2)), model.layers[2].up(on.batch(2))


class Looks(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Embedding(30, WIDTH, **options), Layer()]).to(DEVICE)

    def forward(self, x):
        return self.layers[1](self.layers[0](torch.arange(5, device=DEVICE)) + x)


@same_as_plain(cases=[({"max_norm": 1.0},), ({"sparse": True},), ({"padding_idx": 2},)])
def test_an_embeddings_options(on, options):
    model = Looks(**options)
    return on.train(model, on.shard(model))


def test_running_statistics_in_a_parameter_are_refused():
    model = nn.BatchNorm1d(3)
    model.running_mean = nn.Parameter(torch.zeros(3), requires_grad=False)
    shardopt.shard(model, device="cpu")
    with pytest.raises(shardopt.UsageError, match=r"'running_mean'.*Make it a buffer"):
        model(torch.randn(4, 3))


def write_differently(rank):
    model = Net()
    shardopt.shard(model, stage=3, units=["layers.*"], device=DEVICE)
    model.layers[0].register_forward_pre_hook(lambda each, x: each.norm.bias.data.copy_(x[0][0]))
    model(torch.full((1, WIDTH), float(rank), device=DEVICE))


def test_ranks_that_write_different_weights_in_forward_are_told():
    for error in outcomes(2, write_differently):
        assert isinstance(error, shardopt.UsageError)
        assert "different values to 'layers.0.norm.bias'" in str(error)
