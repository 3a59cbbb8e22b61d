import pytest
import torch
from torchvision.transforms import functional as reference

from backflow.protocol.rng import make_generator
from backflow.vision.augment import Crop, Photometry, augment_batch
from backflow.vision.sampler import ImageDataset, PhaseSampler
from backflow.vision.settings import Augment, Regime

PIXELS = torch.randint(256, (50, 32, 32, 3), dtype=torch.uint8, generator=make_generator("pixels"))


def augment_with_torchvision(name, row, crop, photometry, index):
    image = PIXELS[row].permute(2, 0, 1).double() / 255
    if name == "none":
        return image
    image = reference.crop(reference.pad(image, 4, padding_mode="reflect"), crop.top[index], crop.left[index], 32, 32)
    image = reference.hflip(image) if crop.flip[index] else image
    if name == "color":
        image = reference.adjust_brightness(image, float(photometry.brightness[index]))
        image = reference.adjust_contrast(image, float(photometry.contrast[index]))
        image = reference.adjust_saturation(image, float(photometry.saturation[index]))
        return reference.rgb_to_grayscale(image, 3) if photometry.grey[index] else image
    return reference.gaussian_blur(image, 3, float(photometry.sigma[index])) if name == "blur" else image


@pytest.mark.parametrize("name", ["none", "weak", "color", "blur"])
def test_matches_torchvision_with_same_parameters(name):
    rows = torch.randperm(50, generator=make_generator("rows"))[:40]
    crop = Crop(*(field[0] for field in Crop.sample(40, [make_generator("crop")])))
    photometry = Photometry(*(x.double().view(-1, 1, 1, 1) for x in Photometry.sample(40, [make_generator("look")])))
    expected = torch.stack(
        [augment_with_torchvision(name, row, crop, photometry, index) for index, row in enumerate(rows)]
    )
    actual = augment_batch(name, PIXELS, rows, crop, photometry if name in ("color", "blur") else None, torch.float64)
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)


def test_parameters_cover_their_ranges():
    crop, photometry = (
        Crop.sample(20_000, [make_generator("crop")]),
        Photometry.sample(20_000, [make_generator("look")]),
    )
    assert crop.top.unique().tolist() == crop.left.unique().tolist() == list(range(9))
    assert [float(crop.flip.double().mean()), float(photometry.grey.double().mean())] == pytest.approx(
        [0.5, 0.2], abs=0.01
    )
    for factor in (photometry.brightness, photometry.contrast, photometry.saturation):
        assert [float(factor.min()), float(factor.max())] == pytest.approx([0.6, 1.4], abs=0.01)
    assert [float(photometry.sigma.min()), float(photometry.sigma.max())] == pytest.approx([0.1, 2], abs=0.01)


def make_dataset(pixels):
    labels = (torch.arange(len(pixels)) % 2).numpy()
    arrays = {"train_x": pixels.numpy(), "train_y": labels, "test_x": pixels.numpy(), "test_y": labels}
    return ImageDataset(arrays, torch.device("cpu"), channels_last=True)


def test_images_are_normalised_by_training_moments():
    normalised = make_dataset(PIXELS // torch.tensor([1, 2, 5], dtype=torch.uint8)).get_held_out(
        torch.arange(50), torch.float64
    )
    assert normalised.mean((0, 2, 3)).tolist() == pytest.approx([0] * 3, abs=1e-9)
    assert normalised.std((0, 2, 3), correction=0).tolist() == pytest.approx([1] * 3, abs=1e-9)


@pytest.mark.parametrize("option", [None, "per_example", "per_step", "shared_crop"])
def test_augment_option_controls_shared_draws(option):
    options = {"per_example": True, "per_step": True, "shared_crop": False}
    options |= {option: not options[option]} if option else {}
    augmentations = dict.fromkeys(("aug_a", "aug_a_prime", "aug_b"), "weak")
    regime = Regime(k=2, lr=0.1, momentum=0, overlap=1, same_classes=False, **augmentations)
    one_image = make_dataset(PIXELS[:1].repeat(50, 1, 1, 1))
    a, a_prime, _ = PhaseSampler(one_image, regime, Augment(**options), 16, torch.float32)(make_generator(0))
    assert (len(a[0][0].unique(dim=0)) == 1) == (option == "per_example")
    assert torch.equal(a[0][0], a[1][0]) == (option == "per_step")
    assert torch.equal(a[0][0], a_prime[0][0]) == (option == "shared_crop")
