"""Between the passes, parameters and gradients are tensors, and the model may change."""

import copy
import io
import pickle

import safetensors.torch
import torch
from both import DEVICE, WIDTH, Layer, Net, adamw, ordinary, same_as_plain, sgd, values
from torch import nn
from torch.nn.utils import prune


@same_as_plain
def test_reading_a_weight(on):
    model = Net()
    on.train(model, on.shard(model), [0])
    weight = model.layers[1].up.weight
    return (
        (weight.sum(), weight.data.norm(), weight.norm(1).item(), weight.abs().max()),
        (weight[3], weight.T, weight.tolist(), weight.half(), weight.detach().cpu().numpy()),
        (torch.cat([weight, weight]), weight @ weight.t(), torch.linalg.svdvals(weight)),
        (weight.std(0), (weight > 0).sum(), weight.detach().clone(), weight.isnan().any()),
        nn.utils.parameters_to_vector(model.parameters()),
        torch.from_dlpack(weight.data).clone(),
        (isinstance(weight, nn.Parameter), weight.is_leaf, weight.element_size(), len(weight)),
    )


def write_weights(on):
    model = Net()
    optimizer = on.shard(model, adamw)
    first, second, third = model.layers
    on.train(model, optimizer, [0])
    torch.manual_seed(1)
    nn.init.orthogonal_(first.up.weight)
    nn.init.normal_(first.down.weight, std=0.1)
    nn.init.ones_(first.up.bias[10:20])
    first.up.weight[5].data.zero_()
    first.up.bias.data[3] = 1
    first.down.bias.data = torch.linspace(0, 1, WIDTH, device=DEVICE)
    model.first.weight.data = model.first.weight.data.T
    second.up.weight.data.mul_(0.5).add_(third.up.weight.data)
    with torch.no_grad():
        second.down.weight[:, ::2] = 0
        second.norm.weight /= second.norm.weight.norm()
        third.down.weight.T[0].copy_(third.norm.weight)
        torch.mul(third.up.bias, 2, out=second.up.bias)
    if DEVICE == "cpu":
        third.norm.bias.detach().numpy()[:] = 0.25
    written = values(model)
    return written, on.train(model, optimizer, [1, 2])


@same_as_plain
def test_writing_a_weight(on):
    return write_weights(on)


@same_as_plain(precision="bf16", tolerance=1e-4)
def test_writing_a_weight_in_bf16(on):
    return write_weights(on)


@same_as_plain
def test_a_vector_of_all_weights_goes_out_and_back(on):
    model = Net()
    optimizer = on.shard(model)
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector * 0.5, model.parameters())
    return on.train(model, optimizer)


@same_as_plain
def test_a_penalty_on_the_weights(on):
    model = Net()
    optimizer = on.shard(model)
    anchors = [each.detach().clone() for each in model.parameters()]
    for step in range(3):
        pairs = zip(model.parameters(), anchors, strict=True)
        penalty = sum((now - then).square().sum() + 0.01 * now.abs().sum() for now, then in pairs)
        (on.loss(model, step) + (1 + on.rank) * penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
    return values(model)


@same_as_plain
def test_averages_made_by_hand_and_by_pytorch(on):
    model = Net()
    optimizer = on.shard(model)
    shadow = [each.detach().clone() for each in model.parameters()]
    teacher = copy.deepcopy(model).requires_grad_(False)
    rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rule)
    for step in range(3):
        on.train(model, optimizer, [step])
        averaged.update_parameters(model)
        for mine, theirs, now in zip(shadow, teacher.parameters(), model.parameters(), strict=True):
            mine.lerp_(now.detach(), 0.3)
            theirs.data.mul_(0.9).add_(now.data, alpha=0.1)
    for param, mine in zip(model.parameters(), shadow, strict=True):
        param.data.copy_(mine)
    return values(model), values(teacher), values(averaged)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@same_as_plain
def test_state_dicts_restore_a_run(on):
    model = Net()
    optimizer = on.shard(model, adamw)
    on.train(model, optimizer, range(2))
    best = copy.deepcopy(model.state_dict())
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    on.train(model, optimizer, [2])
    model.load_state_dict(best)
    other = Net(seed=1)
    other_optimizer = on.shard(other, adamw)
    other.load_state_dict(saved[0])
    other_optimizer.load_state_dict(copy.deepcopy(saved[1]))
    return values(model), saved[1]["state"], on.train(other, other_optimizer, [2, 3])


@same_as_plain
def test_one_rank_saves_a_state_dict_that_all_have_taken(on):
    model = Net()
    on.train(model, on.shard(model), [0])
    state = model.state_dict()
    if on.rank == 0:
        return safetensors.torch.load(safetensors.torch.save(state)), pickle.loads(
            pickle.dumps(state)
        )
    return True


@same_as_plain
def test_reading_and_writing_gradients(on):
    model, seen = Net(), []
    optimizer = on.shard(model)
    first, second, third = model.layers
    for step in range(3):
        seen.append(first.up.weight.grad is None)
        on.loss(model, step).backward()
        seen.append(ordinary([each.grad for each in model.parameters()]))
        first.up.weight.grad.mul_(2)
        first.down.weight.grad[:3] = 0
        second.up.weight.grad = None
        second.down.weight.grad = second.down.weight.grad.sign() / 10
        third.up.weight.grad += third.up.weight.detach()
        on.loss(model, step + 10).backward()
        optimizer.step()
        seen.append([each.grad.norm() for each in model.parameters()])
        model.zero_grad(set_to_none=step != 1)
    return values(model), seen


@same_as_plain
def test_gradients_add_up_across_steps_until_they_are_dropped(on):
    model = Net()
    optimizer = on.shard(model)
    for step in range(3):
        on.loss(model, step).backward()
        optimizer.step()
        on.save(optimizer)
    optimizer.step()
    return values(model)


@same_as_plain(cases=[(2, None), (1, False), (float("inf"), True)])
def test_clipping(on, order, foreach):
    model, norms = Net(), []
    optimizer = on.shard(model)
    for step in range(3):
        on.loss(model, step).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3, order, foreach=foreach))
        norms.append(nn.utils.clip_grad_norm_(model.layers[1].parameters(), 0.05, order))
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        optimizer.step()
        optimizer.zero_grad()
    return values(model), norms


@same_as_plain(precision="fp16", tolerance=1e-3)
def test_a_grad_scaler(on):
    model, seen = Net(), []
    optimizer = on.shard(model)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, growth_interval=2)
    for step in range(5):
        scaler.scale(on.loss(model, step) * (1e9 if (step, on.rank) == (1, 1) else 1)).backward()
        if step > 2:
            scaler.unscale_(optimizer)
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen.append(scaler.get_scale())
    return values(model), seen


@same_as_plain
def test_no_sync(on):
    model = Net()
    optimizer = on.shard(model)
    for step in range(2):
        with model.no_sync():
            on.loss(model, 10 + step).backward()
        on.train(model, optimizer, [step])
    return values(model)


@same_as_plain
def test_freezing_and_unfreezing(on):
    model = Net()
    model.layers[:2].requires_grad_(False)
    params = [*model.head.parameters(), *model.layers[1:].parameters()]
    optimizer = on.shard(model, adamw, params)
    on.train(model, optimizer, [0])
    model.layers[1].requires_grad_()
    on.train(model, optimizer, [1])
    optimizer.add_param_group({"params": model.layers[0].requires_grad_().parameters(), "lr": 0.1})
    model.layers[2].requires_grad_(False)
    return on.train(model, optimizer, [2, 3])


@same_as_plain
def test_a_replaced_head_and_a_pruned_layer(on):
    model = Net()
    optimizer = on.shard(model, adamw)
    on.train(model, optimizer, [0])
    torch.manual_seed(1)
    model.head = nn.Linear(WIDTH, 7).to(DEVICE)
    optimizer.add_param_group({"params": model.head.parameters()})
    prune.l1_unstructured(model.layers[0].up, "weight", 0.5)
    return on.train(model, optimizer, [1, 2])


@same_as_plain
def test_a_second_optimizer_and_a_new_one(on):
    model = Net()
    first = on.shard(model, adamw, list(model.layers.parameters()))
    second = torch.optim.RMSprop([*model.first.parameters(), *model.head.parameters()], eps=1e-3)
    for step in range(2):
        on.loss(model, step).backward()
        for optimizer in (first, second):
            optimizer.step()
            optimizer.zero_grad()
    return on.train(model, sgd(model.parameters()), [2, 3])


class Counts(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.codes = nn.Parameter(torch.randint(-9, 9, (40, WIDTH), dtype=torch.int8), False)
        self.order = nn.Parameter(torch.randperm(WIDTH), False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)[:, self.order] + self.codes[self.calls] / 10

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


@same_as_plain(tolerance=1e-4)
def test_buffers_integers_and_extra_state_are_resumed(on):
    model = Net(Counts)
    optimizer = on.shard(model)
    on.train(model, optimizer, range(2))
    model.eval()(on.batch(0))
    on.save(optimizer)
    model = Net(Counts, seed=1)
    optimizer = on.shard(model)
    on.resume(optimizer)
    on.train(model, optimizer, [2])
    return model.eval()(on.batch(0)), values(model)
