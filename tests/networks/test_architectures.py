import itertools

import numpy as np
import pytest
import torch
from support.nuclei import nuclei_field

from napari_cmdnet import fine_tune, load_model, segment
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.models.card import (
    ASCNetArchitecture,
    CMDNetArchitecture,
    DeepLabArchitecture,
    FCNArchitecture,
    UNetArchitecture,
)
from napari_cmdnet.models.model import build_network, save_model
from napari_cmdnet.networks.backbones import ConvNeXtBlock, ResidualBlock
from napari_cmdnet.networks.cmdc_network import SharedRateBlock
from napari_cmdnet.networks.export import to_plain_torch
from napari_cmdnet.networks.frozen import FusedConvNeXtBlock, freeze
from napari_cmdnet.training.distillation import Teacher, record_features
from napari_cmdnet.training.loop import Budget, ParameterGroup, fit
from napari_cmdnet.training.loss import make_targets, segmentation_loss

SWITCHES = ("encoder", "decoder", "cross", "attention")
PLAIN = dict.fromkeys(SWITCHES, False)
HOSTS = {
    "cmdnet": CMDNetArchitecture(blocks=(1, 1, 1, 1), width=4, widths=(8, 8, 8, 8)),
    "unet": UNetArchitecture(width=4),
    "fcn8s": FCNArchitecture(width=4, head_width=8, score_width=8),
    "deeplabv3": DeepLabArchitecture(blocks=(1, 1, 1, 1), width=4, head_width=8),
}
CONVNEXT = CMDNetArchitecture(backbone="convnext", blocks=(1, 1, 1), width=8, widths=(8, 8))
LAYOUTS = {
    "convnext": CONVNEXT,
    "convnext, 4 stages, ASC": CONVNEXT.changed(
        blocks=(1, 1, 1, 1), widths=(8, 8, 8), adaptive=(4, 16), range=2
    ),
    **HOSTS,
    **{f"{name} plain": host.changed(**PLAIN, contour=False) for name, host in HOSTS.items()},
    **{f"{name} ASC": host.changed(adaptive=(4, 16), range=2) for name, host in HOSTS.items()},
    "cmdnet plain": HOSTS["cmdnet"].changed(**PLAIN, contour=False, context=False),
    "ascnet7": ASCNetArchitecture(depth=7, width=8),
    "ascnet14": ASCNetArchitecture(depth=14, width=8),
    "classic": ASCNetArchitecture(depth=7, width=8, dilations=(1,) * 7, contour=False),
    "dilated": ASCNetArchitecture(depth=7, width=8, dilations=(1, 1, 2, 4, 8, 16, 1)),
}
CPU = torch.device("cpu")


def card_of(layout):
    return load_model("nuclei").card.changed(name="tiny", architecture=layout, halo=256)


def network_of(layout):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build_network(card_of(layout))


def noise(*shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.contiguous(memory_format=torch.channels_last)


def picture():
    """Two squares that even a stride of 16 can draw."""
    labels = np.zeros((64, 96), np.uint32)
    labels[:32, :32], labels[32:, 48:] = 1, 2
    pixels = np.random.default_rng(0).normal(200 + 1500 * (labels > 0), 20)
    return pixels.astype(np.uint16), labels


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture(scope="module")
def trained(layout):
    """Overfitted to `picture`."""
    network, (pixels, labels) = network_of(layout), picture()
    x = torch.from_numpy((pixels - pixels.mean()) / pixels.std()).float().expand(1, 3, -1, -1)
    target = torch.from_numpy(np.stack(make_targets(labels, labels >= 0, 1)[:2])).float()[None]
    outputs = slice(1 + layout.contour)

    def loss():
        logits = network(x).logits[:, outputs]
        return segmentation_loss(logits, target[:, outputs], torch.ones(1))

    fit(network, loss, [ParameterGroup(list(network.parameters()), 0.03)], Budget(steps=30))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    network(x)  # so few steps leave the running statistics behind
    return network.eval()


@pytest.fixture(scope="module")
def model(layout, trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    return save_model(trained, card_of(layout), path)


class TestEveryArchitecture:
    def test_shapes(self, layout):
        network = network_of(layout)
        logits, rate = network(noise(2, 3, 64, 96))
        assert logits.shape == (2, 2, 64, 96)
        assert bool(logits[:, 1].sigmoid().max() < 1 / 510) != layout.contour
        if stride := network.rate_stride:
            assert rate.shape == (2, 1, 64 // stride, 96 // stride)
        else:
            assert rate is None

    def test_a_teacher_is_nearest_to_its_own_network(self, layout, trained):
        teacher, pixels, distances = Teacher(trained, CPU), noise(1, 3, 64, 96), []
        for network in (trained, network_of(layout).eval()):
            with record_features(network) as features:
                network(pixels)
            distances.append(teacher.distance(pixels, features))
        assert distances[0] < 0.02 < distances[1]

    def test_every_parameter_gets_a_gradient(self, layout):
        network = network_of(layout)
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(noise(2, 3, 64, 64)).logits
        (logits * noise(*logits.shape)).sum().backward()
        gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
        assert [n for n, g in gradients.items() if g is None or not g.isfinite().all()] == []
        # A narrow ReLU may start shut, and batch norm cancels a bias.
        open_ones = {n: g for n, g in gradients.items() if g.ndim > 1 and "attention" not in n}
        assert [name for name, gradient in open_ones.items() if not gradient.any()] == []

    def test_it_overfits_one_image(self, model):
        pixels, labels = picture()
        found, true = segment(pixels, model).probability[...] > 0.5, labels > 0
        assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.9

    def test_it_is_saved_and_loaded(self, layout, trained, model):
        x = noise(1, 3, 32, 64)
        assert load_model(model.path).card.architecture == layout
        assert model.network()(x).logits.equal(trained(x).logits)

    @torch.no_grad()
    def test_its_frozen_and_portable_forms_agree_with_it(self, trained):
        x = noise(2, 3, 64, 96)
        expected = trained(x).logits
        tolerance = {"atol": 1e-3 * float(expected.abs().max()), "rtol": 0}
        with torch.inference_mode():
            frozen = freeze(trained, CPU, torch.float32)
            torch.testing.assert_close(frozen(x.clone()).logits, expected, **tolerance)
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in frozen.modules())
        torch.testing.assert_close(to_plain_torch(trained)(x).logits, expected, **tolerance)

    def test_tiles_agree_with_the_whole(self, model):
        # One end is brighter, which any pooling over a whole tile would carry to the other.
        pixels = np.tile(picture()[0], 12)[:50, :1140] + np.arange(1140, dtype=np.uint16)
        whole, tiled = (
            segment(pixels, model, tile_size=size, precision="float32") for size in (2048, 384)
        )
        assert np.ptp(whole.probability[...]) > 0.3
        np.testing.assert_allclose(tiled.probability[...], whole.probability[...], atol=0.02)
        assert (tiled.rate_field is None) == (model.network().rate_stride is None)

    def test_it_is_fine_tuned(self, model, tmp_path):
        tuned = fine_tune(
            nuclei_field(), model, tmp_path / "tuned.safetensors", steps=2, hold_out=False,
            objects="nuclei",
        )  # fmt: skip
        x = noise(1, 3, 32, 64)
        before, after = (m.network()(x).logits[:, 0] for m in (model, tuned.model))
        assert tuned.model.card.architecture == model.card.architecture
        assert 0 < (after - before).abs().mean() < 0.5 * before.abs().mean()


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_pointwise_convolution_has_a_stride(name):
    """Its gradient corrupts memory only on some processors, so the test looks at the layers."""
    layers = [m for m in network_of(LAYOUTS[name]).modules() if isinstance(m, torch.nn.Conv2d)]
    assert layers
    pointwise = [layer for layer in layers if layer.kernel_size == (1, 1)]
    assert [layer for layer in pointwise if layer.stride != (1, 1)] == []


@torch.no_grad()
def test_a_shortcut_gives_what_resnets_strided_convolution_does():
    block, x = ResidualBlock(4, 8, stride=2).eval(), noise(2, 4, 9, 12)
    strided = torch.nn.functional.conv2d(x, block.shortcut.conv.weight, stride=2)
    expected = block.second(block.first(x), residual=block.shortcut.norm(strided))
    torch.testing.assert_close(block(x), expected)


@torch.no_grad()
def test_a_fused_convnext_block_is_right_in_every_band_of_a_batch():
    block = ConvNeXtBlock(32)
    for parameter in (block.gamma, block.norm.weight, block.norm.bias):
        parameter.copy_(torch.linspace(-1, 2, 32))
    x = noise(2, 32, 40, 1000)  # three bands each
    expected = block(x)
    with torch.inference_mode():
        fused = FusedConvNeXtBlock(block, torch.float32)(x.clone())
    torch.testing.assert_close(fused, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_convnext_is_frozen_in_half_precision_without_onednn(monkeypatch, dtype):
    """As on a GPU. A variance past the range of float16 must not silence its channel."""
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    network, x = network_of(CONVNEXT).eval(), noise(1, 3, 32, 32)
    for norm in network.norms:
        norm.running_var.fill_(1e6)
        norm.weight.fill_(1e4)
    expected = network(x).logits
    with torch.inference_mode():
        found = freeze(network, CPU, dtype)(x.to(dtype)).logits
    spread = float((expected - network(0 * x).logits).abs().max())
    assert float((found.float() - expected).abs().max()) < 0.2 * spread


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"widths": (8, 8, 8)}, "widths needs 2"),
        ({"adaptive": (2,)}, "no stage"),
        ({"adaptive": (16,)}, "no 3×3"),
    ],
)
def test_sizes_that_do_not_suit_the_backbone_are_refused(sizes, cause):
    with pytest.raises(InputError, match=cause):
        CONVNEXT.changed(**sizes)


def size_of(layout):
    with torch.device("meta"):
        return sum(p.numel() for p in build_network(card_of(layout)).parameters())


@pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
def test_the_switches_are_independent(host):
    sizes = set()
    for values in itertools.product((False, True), repeat=len(SWITCHES)):
        network = network_of(host.changed(**dict(zip(SWITCHES, values, strict=True)))).eval()
        assert network(noise(1, 3, 32, 32)).logits.shape == (1, 2, 32, 32)
        sizes.add(sum(parameter.numel() for parameter in network.parameters()))
    assert len(sizes) == 2 ** len(SWITCHES)
    assert size_of(host) < size_of(host.changed(range=2)) < size_of(host.changed(range=3))


@pytest.mark.parametrize(
    ("switches", "published"),
    [
        ((), 7.76),
        (("encoder",), 7.90),
        (("cross",), 8.07),
        (("decoder", "attention"), 8.42),
        (SWITCHES, 8.86),
    ],
)
def test_unet_has_the_papers_size(switches, published):
    layout = UNetArchitecture(**PLAIN | dict.fromkeys(switches, True))
    assert size_of(layout) / 1e6 == pytest.approx(published, abs=0.03)


@pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
@torch.no_grad()
def test_asc_at_a_rate_of_one_is_the_convolution_that_it_replaces(host):
    plain, adaptive = (network_of(host.changed(adaptive=s)) for s in ((), (4, 8, 16)))
    assert sum(isinstance(module, SharedRateBlock) for module in adaptive.modules()) >= 4
    x, last = noise(2, 3, 64, 64), adaptive.rate[-1].conv
    last.weight.zero_()
    torch.testing.assert_close(adaptive(x).logits, plain(x).logits, atol=2e-3, rtol=0)
    last.bias.fill_(1.5)
    assert (adaptive(x).logits - plain(x).logits).abs().max() > 0.02
