"""Networks and encoders, held to plain PyTorch and to closed forms."""

import copy
import math

import pytest
import torch
from torch import nn

from imrl import DRU, ImrlError, make_env
from imrl.nn import (
    CategoryEncoder,
    ConvEncoder,
    DictEncoder,
    GridEncoder,
    ImageEncoder,
    Network,
    Standardise,
    VectorEncoder,
    Waves,
)
from imrl.nn.bag import one_hot
from imrl.nn.encoders import pixel_moments
from imrl.nn.standardise import moments


@pytest.fixture(scope="module")
def played():
    env = make_env("MiniGrid-DoorKey-6x6-v0", 7, 0)
    return env, env.rollout(99, break_when_any_done=False)


def assert_same_with_gradients(ours, expected, inputs):
    weights = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(list(ours), list(expected), atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(list(each), inputs, weights) for each in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_the_encoder_is_a_linear_layer_on_the_one_hot_grid(played):
    env, steps = played
    encoder, grids = GridEncoder((7, 7, 3), env.objects), steps["observation"].flatten(0, 1)
    known = (grids[..., None, :] == torch.tensor(env.objects)).all(-1)
    marks = torch.cat([torch.zeros_like(known[..., :1]), known], -1).flatten(1).float()
    expected = marks @ encoder.weight[1:] + encoder.weight[0]
    assert_same_with_gradients([encoder(grids)], [expected], encoder.weight)
    torch.testing.assert_close(encoder.double()(grids).float(), expected)


def test_a_grid_that_changed_in_place_is_scanned_again(played):
    env, steps = played
    encoder, cells = GridEncoder((7, 7, 3), env.objects), steps["observation"][:, 0].numpy().copy()
    grids = torch.from_numpy(cells)
    expected = encoder(steps["observation"][:, 50])
    assert not torch.equal(encoder(grids), expected)
    cells[:] = steps["observation"][:, 50].numpy()  # which PyTorch does not notice
    assert torch.equal(encoder(grids), expected)


@pytest.mark.parametrize("shape", [(12, 20), (12, 20, 3), (3, 12, 20)])
def test_images_are_read_with_their_channels_at_either_end(shape):
    encoder = ImageEncoder(shape, torch.tensor(0), torch.tensor(1), 5)
    assert encoder.layers[0].in_channels == (3 if len(shape) == 3 else 1)
    assert encoder(torch.zeros(2, 4, *shape, dtype=torch.uint8)).shape == (2, 4, 5)


def test_each_of_many_pictures_is_encoded_as_it_is_alone():
    encoder, pictures = (
        ImageEncoder((8, 8), torch.tensor(0), torch.tensor(1)),
        torch.randn(2, 300, 8, 8),
    )
    torch.testing.assert_close(encoder(pictures)[1, -1], encoder(pictures[1, -1]))


def test_the_centred_encoder_turns_with_the_learner():
    def key_adds(x, y, heading, key_at):
        state = torch.zeros(2, 8, 7, 3, dtype=torch.uint8)
        state[:, x, y] = torch.tensor([10, 0, heading])
        state[1, *key_at] = torch.tensor([5, 4, 0])
        return encoder(state).diff(dim=0)

    encoder = GridEncoder((8, 7, 3), [(5, 4, 0)], centred=True)
    two_ahead_one_right = key_adds(1, 1, 0, (3, 2))
    for pose in [(4, 2, 1, (3, 4)), (5, 5, 2, (3, 4)), (2, 4, 3, (3, 2))]:
        torch.testing.assert_close(key_adds(*pose), two_ahead_one_right)
    assert not torch.allclose(key_adds(1, 2, 0, (3, 1)), two_ahead_one_right)


@pytest.mark.parametrize("name", ["DoorKey-6x6", "LavaGapS5", "ObstructedMaze-1Dlh"])
def test_the_centred_encoder_tells_all_states_apart(name):
    env = make_env(f"MiniGrid-{name}-v0", 8, 0)
    states = (
        env.rollout(150, break_when_any_done=False)["next", "state"].flatten(0, 1).unique(dim=0)
    )
    codes = GridEncoder(states.shape[1:], env.objects, centred=True)(states)
    assert torch.pdist(codes).min() > 0.01


def test_the_cnn_equals_pytorchs_convolutions(played):
    env, steps = played
    states = steps["state"].flatten(0, 1)
    cnn = ConvEncoder(states.shape[1:], env.objects)
    nn.init.normal_(cnn.first.bias, std=0.2)
    kinds = torch.tensor([*env.objects, *((10, 0, heading) for heading in range(4))])
    image = (states[..., None, :] == kinds).all(-1).permute(0, 3, 1, 2).float()
    image = nn.functional.pad(image, (0, 2, 0, 1))
    for layer in (cnn.first, cnn.second):
        kernel = layer.weight.unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2)
        image = nn.functional.conv2d(image, kernel, layer.bias, stride=2).relu()
    expected = cnn.last(image.permute(0, 2, 3, 1).flatten(1))
    torch.testing.assert_close(cnn(states), expected)
    assert_same_with_gradients([cnn(states)], [expected], list(cnn.parameters()))


@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 3)])
@pytest.mark.parametrize("cnn", [False, True])
def test_networks_take_any_batch_shape(batch, cnn):
    encoder = ConvEncoder((8, 3, 3), []) if cnn else GridEncoder((8, 3, 3), [], centred=True)
    grids = torch.zeros(*batch, 8, 3, 3, dtype=torch.uint8)
    assert Network(encoder, 5, extra=2)(grids, torch.ones(*batch, 2)).shape == (*batch, 5)


def test_a_network_refuses_inputs_that_it_was_not_built_for():
    net, grids = Network(GridEncoder((7, 7, 3), []), 1, extra=2), torch.zeros(4, 7, 7, 3)
    with pytest.raises(ImrlError, match="uint8"):
        net(grids, torch.ones(4, 2))
    with pytest.raises(ImrlError, match="extra=2"):
        net(grids.byte(), torch.ones(4, 3))


def test_the_relaxed_dru_is_a_logistic_in_training_and_a_threshold_in_execution():
    dru, logit = DRU("relaxed", 2.0), torch.tensor([-0.5, 0.0, 0.5])
    assert dru(logit, torch.ones(3))[2].item() == pytest.approx(1 / (1 + math.exp(-2.5)))
    assert dru(logit).tolist() == [0, 0, 1]


def layout(encoder):
    return encoder.kind_of, encoder.kinds, encoder.centred


@pytest.mark.parametrize("key", ["observation", "state"])
@pytest.mark.parametrize("name", ["DoorKey-5x5", "MemoryS7", "ObstructedMaze-1Dlh"])
def test_the_operators_equal_the_one_hot_product_and_its_transpose(name, key):
    env = make_env(f"MiniGrid-{name}-v0", 8, 0)
    grids = env.rollout(60, break_when_any_done=False)[key].flatten(0, 1)
    encoder = GridEncoder(grids.shape[1:], env.objects[:-1], 5, centred=key == "state")
    marks, table, values = one_hot(grids, *layout(encoder)), encoder.weight, torch.randn(480, 5)
    torch.testing.assert_close(encoder(grids), marks @ table)
    (spread,) = torch.autograd.grad(encoder(grids), table, values)
    torch.testing.assert_close(spread, marks.T @ values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("hidden", "dtype"), [(1, torch.float32), (100, torch.float64), (300, torch.float32)]
)
def test_the_operators_take_any_width_and_precision(played, hidden, dtype):
    env, steps = played
    grids = steps["observation"].flatten(0, 1)
    encoder = GridEncoder(grids.shape[1:], env.objects, hidden).to(dtype)
    expected = one_hot(grids, *layout(encoder)).to(dtype) @ encoder.weight
    assert_same_with_gradients([encoder(grids)], [expected], [encoder.weight])


@pytest.mark.parametrize("key", ["observation", "state"])
def test_the_operators_pass_opcheck(played, key):
    env, steps = played
    grids = steps[key][:, 40]  # not contiguous
    encoder = GridEncoder(grids.shape[1:], env.objects, 3, centred=key == "state")
    ops, table = torch.ops.imrl, encoder.weight.detach()
    found = ops.rows(grids, *layout(encoder))
    torch.library.opcheck(ops.rows, (grids, *layout(encoder)))
    torch.library.opcheck(ops.product, (table, *found, 7, False))
    torch.library.opcheck(ops.product, (torch.randn(7, 3), *found, len(table), True))


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (9, 8)])
def test_a_grid_with_something_in_every_cell_is_encoded_whole(shape, centred):
    grids = torch.tensor([2, 5, 0], dtype=torch.uint8).repeat(3, *shape, 1)
    if centred:
        grids = torch.cat([grids, grids[:, :1]], 1)
        grids[:, 1, 1, 0] = 10  # the learner
    encoder = GridEncoder(grids.shape[1:], [(2, 5, 0)], 4, centred=centred)
    torch.testing.assert_close(encoder(grids), one_hot(grids, *layout(encoder)) @ encoder.weight)


def test_the_backward_pass_does_not_scan_the_grids_again(on_grid):
    net, grids = on_grid
    with torch.profiler.profile() as profile:
        net(grids).sum().backward()
    calls = [each.name for each in profile.events() if each.name.startswith("imrl::")]
    assert calls == ["imrl::rows", "imrl::product", "imrl::product"]


@pytest.fixture
def on_grid(played):
    env, steps = played
    return Network(GridEncoder((7, 7, 3), env.objects), 2, gain=1), steps["observation"][:, 40]


def test_an_ensemble_runs_under_vmap(on_grid):
    net, grids = on_grid
    other = Network(copy.deepcopy(net.encoder), 2, gain=1)
    state = torch.func.stack_module_state([net, other])
    both = torch.vmap(lambda *each: torch.func.functional_call(net, each, grids))(*state)
    torch.testing.assert_close(both, torch.stack([net(grids), other(grids)]))


def test_gradients_for_each_sample_sum_to_autograds(on_grid):
    net, grids = on_grid
    error = lambda weights, grid: torch.func.functional_call(net, weights, grid).sum()  # noqa: E731
    each = torch.vmap(torch.func.grad(error), (None, 0))(dict(net.named_parameters()), grids)
    expected = torch.autograd.grad(net(grids).sum(), net.parameters())
    torch.testing.assert_close(tuple(part.sum(0) for part in each.values()), expected)


def test_second_derivatives_equal_finite_differences(on_grid):
    encoder, grids = GridEncoder((7, 7, 3), [], 2).double(), on_grid[1]
    encode = lambda table: torch.func.functional_call(encoder, {"weight": table}, grids)  # noqa: E731
    assert torch.autograd.gradgradcheck(lambda table: encode(table).sin(), encoder.weight)


def test_hooks_fire_on_every_layer(on_grid):
    (net, grids), called = on_grid, set()
    for layer in net.modules():
        layer.register_forward_hook(lambda module, *_: called.add(module))
    net(grids)
    assert called == set(net.modules())


@pytest.mark.parametrize("encoder", [GridEncoder, ConvEncoder])
def test_what_is_not_a_grid_is_refused(encoder):
    with pytest.raises(ImrlError, match=r"not \[7, 7, 12\]"):
        encoder((7, 7, 12), [])
    with pytest.raises(ImrlError, match=r"not \[2, 7, 7, 12\]"):
        encoder((7, 7, 3), [])(torch.zeros(2, 7, 7, 12, dtype=torch.uint8))


def test_vectors_are_standardised():
    numbers = 5 + 30 * torch.randn(9, 2, 3)
    encoder = VectorEncoder(torch.full((2, 3), 5), torch.full((2, 3), 3), 16)
    z = (numbers.flatten(1) - 5) / 3
    expected = (z / (1 + z.abs() / 10)) @ encoder[1].weight.T + encoder[1].bias
    assert_same_with_gradients([encoder(numbers)], [expected], list(encoder.parameters()))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_numbers_of_any_type_are_standardised(dtype):
    standardise = Standardise(torch.tensor([0.5]), torch.tensor([0.05]))
    assert standardise(torch.tensor([[0], [1]]).to(dtype)).tolist() == [[-5], [5]]


def test_a_float64_number_with_a_large_offset_keeps_its_digits():
    clock = torch.tensor([[0.0], [1]], dtype=torch.float64) + 1.7e9
    assert Standardise(clock.mean(0), torch.tensor([0.05]))(clock).tolist() == [[-5], [5]]


def test_moments_follow_the_inputs_only_in_training_with_gradients():
    standardise, inputs = Standardise(torch.zeros(1), torch.ones(1)), 3 + 2 * torch.randn(999, 1)
    standardise.eval()(inputs)
    with torch.no_grad():
        standardise.train()(inputs)
    assert (standardise.mean, standardise.deviation) == (0, 1)
    for _ in range(2000):
        standardise(inputs)
    assert (standardise.mean.item(), standardise.deviation.item()) == pytest.approx((3, 2), abs=0.2)


@pytest.mark.parametrize("code", [999_999, -1e20])
def test_one_faulty_reading_does_not_flatten_the_others(code):
    standardise, readings = Standardise(torch.zeros(1), torch.ones(1)), torch.randn(512, 1)
    standardise(torch.cat([readings, torch.tensor([[code]])]))
    assert standardise(readings).std() > 0.8


@pytest.mark.parametrize("share", [0.002, 0.05, 0.4])
@pytest.mark.parametrize("codes", [[9999], [-1], [-9999, 9999], [-torch.finfo().max]])
def test_a_recurring_code_leaves_the_real_readings_their_size(codes, share):
    readings, codes = 5 + torch.randn(2000, 1) / 100, torch.tensor(codes).float()[:, None]
    sample = torch.cat([readings, codes.repeat(int(2000 * share / len(codes)), 1)])
    standardise = Standardise(*moments(sample))
    for _ in range(200):
        standardise(sample[torch.randperm(len(sample))[:512]])
    assert standardise.mean.item() == pytest.approx(5, abs=0.002)
    assert standardise.deviation.item() == pytest.approx(0.01, rel=0.1)
    assert (standardise(codes).abs() > 9).all()


def test_a_rare_code_is_left_out_beside_a_reading_that_never_moved():
    sample = torch.zeros(800, 2)
    sample[::20, 0], sample[::2, 1] = 9999, 255
    mean, deviation = moments(sample)
    assert (mean.tolist(), deviation[0]) == ([0, 127.5], 0)


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_common_code_is_left_out_though_the_readings_are_wide(share):
    readings = 100 + 15 * torch.randn(4000)
    found = moments(readings.where(torch.rand(4000) > share, -999))
    assert [each.item() for each in found] == pytest.approx([100, 15], rel=0.1)


@pytest.mark.parametrize("unit", [1e-6, 1e-2, 1, 1e4])
def test_a_number_that_moves_late_comes_to_its_own_unit(unit):
    flat = torch.full((512, 1), 0.3 * unit)
    standardise, readings = Standardise(*moments(flat)), flat + unit * torch.randn(512, 1)
    for inputs in [flat] * 50 + [torch.cat([flat, torch.tensor([[9999e4]])])] + [readings] * 400:
        found = standardise(inputs)
    assert 0.5 < found.std() < 1.5


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_the_moments_follow_numbers_whose_squares_no_float32_holds(unit):
    readings = unit * torch.randn(512, 1)
    standardise = Standardise(torch.zeros(1), torch.tensor([3 * unit]))
    for _ in range(1500):
        standardise(readings)
    assert standardise.deviation.item() / unit == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("shape", "at"), [((8, 9), 1), ((8, 9), 2), ((8, 8, 4), 3), ((2, 8, 8), 1)]
)
def test_parts_of_a_picture_with_unlike_units_each_get_their_own(shape, at):
    noise = torch.randn(64, *shape)
    pictures = noise.clone()
    pictures.select(at, 0).mul_(300).add_(101_325)
    mean, deviation = pixel_moments(pictures)
    torch.testing.assert_close(((pictures - mean) / deviation).float(), noise, atol=0.2, rtol=0.2)


def test_an_object_in_rows_that_held_only_noise_is_read_as_ten_at_most():
    pictures = torch.randn(64, 8, 8) / 100 + torch.arange(8)[:, None]  # the depths of a floor
    encoder, read = ImageEncoder((8, 8), *pixel_moments(pictures)), []
    encoder.layers.register_forward_pre_hook(lambda _, given: read.extend(given))
    encoder(pictures[:1] + 1)
    assert read[0].unique().tolist() == [10]


def test_the_ground_of_a_sparse_map_is_no_code_whatever_its_value():
    cells = torch.where(torch.rand(500, 64) < 0.05, 1 + torch.randn(500, 64) / 20, -1).double()
    torch.testing.assert_close(moments(cells), (cells.mean(0), cells.std(0)))
    assert pixel_moments(cells.view(-1, 8, 8))[0].item() == pytest.approx(-0.9, abs=0.01)


def test_a_bright_spot_in_the_dark_is_one_picture():
    pictures = torch.rand(64, 8, 8) / 1000
    pictures[:, 3:5, 3:5] = torch.rand(64, 2, 2)
    assert [each.shape for each in pixel_moments(pictures)] == [(), ()]


def test_flags_levels_and_sparse_numbers_have_no_codes():
    luck, noise = torch.rand(2, 1000)
    levels = (luck < 0.1) * (1 + (noise < 0.5))
    sample = torch.stack([luck < 0.01, levels, (luck < 0.1) * (100 + noise), noise], 1).double()
    torch.testing.assert_close(moments(sample), (sample.mean(0), sample.std(0)))


def test_a_pixel_that_is_no_number_is_not_hidden_as_a_code():
    encoder = ImageEncoder((8, 8), torch.tensor(0), torch.tensor(1))
    assert encoder(torch.full((8, 8), torch.nan)).isnan().all()


def test_rare_large_readings_come_to_be_told_apart():
    standardise, readings = Standardise(torch.zeros(1), torch.ones(1)), torch.randn(512, 1)
    readings[:2, 0] = torch.tensor([1e3, 2e3])
    for _ in range(500):
        lower, higher = standardise(readings)[:2, 0]
    assert higher - lower > 1


def test_waves_are_the_sines_and_cosines_of_four_harmonics():
    quarter = torch.tensor([[1.0, 0, 0, -1, -1, 0, 0, 1]])
    torch.testing.assert_close(Waves(8)(torch.tensor([[2.0]])), quarter)


def test_categories_are_one_hot():
    encoder = CategoryEncoder(torch.tensor([2, 3]), 16)
    marks = torch.tensor([[1.0, 0, 0, 0, 1], [0, 1, 1, 0, 0], [0, 1, 0, 1, 0]])
    ours = encoder(torch.tensor([[0, 2], [1, 0], [1, 1]]))
    assert_same_with_gradients([ours], [marks @ encoder.weight], encoder.weight)
    for outside in ([2, 0], [0, -1]):
        with pytest.raises(ImrlError, match="outside its space"):
            encoder(torch.tensor([outside]))


def test_the_binary_dru_is_a_threshold_on_logistic_noise_of_its_deviation():
    logit, noise = torch.linspace(-5, 5, 21), torch.rand(20_000, 1).logit()
    rates = (logit + 3 * noise / noise.std() > 0).float().mean(0)
    torch.testing.assert_close(DRU("binary", 3).distribution(logit).probs, rates, atol=0.02, rtol=0)


def test_the_binary_dru_stays_finite_far_from_zero():
    logit = torch.tensor([-1e4, 1e4, -1e4], requires_grad=True)
    log_prob = DRU().distribution(logit).log_prob(torch.tensor([1.0, 0, 0])).sum()
    assert math.isfinite(log_prob.item() + torch.autograd.grad(log_prob, logit)[0].sum())


def test_encoders_take_what_users_compose_and_keep_their_own_moments():
    grids = torch.ones(2, 8, 8, 3, dtype=torch.uint8).transpose(1, 2)
    assert ConvEncoder((8, 8, 3), [(2, 5, 0)], 5)(grids).shape == (2, 5)
    parts = DictEncoder({"a": CategoryEncoder(torch.tensor(3), 5)})
    assert Network(parts, 2)({"a": torch.tensor([1])}).shape == (1, 2)
    ImageEncoder((8, 8), mean := torch.zeros(()), torch.ones(())).mean.fill_(1)
    assert mean == 0
    with pytest.raises(ImrlError, match="cannot be below 0"):
        Standardise(torch.zeros(2), torch.tensor([1.0, -1]))
