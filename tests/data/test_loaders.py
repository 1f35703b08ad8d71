import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tf_crobust as cr
from tests import support
from tests.support import THREAT, digit_logits
from tf_crobust.config import HeldData
from tf_crobust.data import held

IMAGES, LABELS = support.digits()
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
IS_RIGHT = digit_logits(IMAGES / 255).argmax(1) == LABELS


def measured(*data, model=digit_logits, **options):
    return cr.evaluate(model, *data, threat=THREAT, attacks=["none"], **options)


def read(given, **stated):
    return held.read(HeldData.of(given), cr.ModelConfig(**stated))


def assert_the_digits(found, in_order=True):
    order = slice(None) if in_order else np.lexsort(found.images.reshape(40, -1).T)
    due = slice(None) if in_order else np.lexsort(IMAGES.reshape(40, -1).T)
    np.testing.assert_array_equal(found.images[order], IMAGES[due])
    np.testing.assert_array_equal(found.labels[order], LABELS[due])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for place, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (root / NAMES[label]).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).save(root / NAMES[label] / f"{place}.png")
    return root


class Batches(keras.utils.Sequence):
    def __init__(self, noise=0):
        super().__init__()
        self.order, self.noise, self.draws = np.arange(40), noise, np.random.default_rng()

    def __len__(self):
        return 3

    def __getitem__(self, place):
        rows = self.order[16 * place : 16 * place + 16]
        return IMAGES[rows] + self.noise * self.draws.random(), LABELS[rows]

    def on_epoch_end(self):
        self.draws.shuffle(self.order)


def test_a_folders_path_serves_every_verb(folder):
    found = measured(folder, class_names=NAMES)
    assert found.accuracy["clean"] == IS_RIGHT.mean()
    assert cr.verify(found, digit_logits)
    options = {"threat": THREAT, "class_names": NAMES, "num_examples": 10}
    attacked = cr.attack(digit_logits, str(folder), attacks=["none"], **options)
    assert attacked.labels.tolist() == [*range(10)]
    proofs = cr.certify(support.digit_network(), folder, threats=["linf"], **options)
    assert not (proofs.proved["linf"] & attacked.broken).any()
    with pytest.raises(cr.UserError, match="its own labels"):
        measured(folder, LABELS)


def test_a_resized_keras_data_set_that_shuffles_keeps_its_classes_and_resumes(folder, tmp_path):
    def dataset(size=14):
        return keras.utils.image_dataset_from_directory(
            folder, image_size=(size, size), color_mode="grayscale", interpolation="bicubic"
        )

    network, options = support.digit_network(), {"class_names": NAMES, "output_dir": tmp_path}
    first, again = (measured(dataset(), model=network, **options) for _ in range(2))
    assert first.accuracy["clean"] == IS_RIGHT.mean()
    assert again.fingerprints == first.fingerprints
    assert cr.verify(tmp_path, network, dataset())
    with pytest.raises(cr.UserError, match="handed over in Python"):
        cr.verify(tmp_path, network)
    theirs = np.concatenate([images for images, _ in dataset(20)]).clip(0, 255) / 255
    ours = read(dataset(20)).images
    np.testing.assert_allclose(np.sort(ours, axis=None), np.sort(theirs, axis=None), atol=1e-6)


def test_a_keras_loader_that_shuffles_has_one_order_and_one_that_augments_is_refused():
    first, second = read(Batches()), read(Batches())
    assert_the_digits(first, in_order=False)
    np.testing.assert_array_equal(first.images, second.images)
    with pytest.raises(cr.UserError, match="augmentation"):
        read(Batches(noise=0.5))


def test_a_random_sample_of_a_tf_dataset_is_told_from_augmentation():
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))
    sample = read(dataset.map(lambda x, y: (x[::-1], y)).shuffle(40).take(10))
    assert len(sample.images) == 10
    assert [finding.kind for finding in sample.findings] == ["random_sample"]
    tf.random.set_seed(None)  # With a seed, every reading would flip the same images.
    with pytest.raises(cr.UserError, match="augmentation"):
        read(dataset.map(lambda x, y: (tf.image.random_flip_left_right(x), y)).batch(8))


def test_a_stated_normalisation_is_undone_only_if_the_pixels_bear_it_out():
    pair = np.float32((IMAGES / 255 - 0.5) / 0.5), LABELS
    assert_the_digits(read(pair, input_mean=0.5, input_std=0.5))
    for stated in ({}, {"input_mean": 0.485, "input_std": 0.229}):
        with pytest.raises(cr.UserError, match="before any normalisation"):
            read(pair, **stated)


def test_a_loader_trains_resumes_and_is_known_to_have_trained_the_model(tmp_path):
    for _ in range(2):
        data, small = cr.DataConfig(Batches()), {"batch_size": 16, "validation_examples": 8}
        cr.train(support.train_config(data, defense="natural", epochs=1, **small), tmp_path)
    found = measured(Batches(), model=tmp_path)
    assert any(text.startswith("32 of these examples trained") for text in found.warnings)
    assert measured(Batches(), model=tmp_path, num_examples=40).num_examples == 8


def test_pytorchs_loaders_give_each_example_once_and_in_order():
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    tensors = torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.tensor(LABELS)
    pairs = data.TensorDataset(*tensors)
    for given in (
        tensors,
        pairs,
        data.DataLoader(pairs, 16, shuffle=True, drop_last=True),
        data.DataLoader(pairs, None),
        data.DataLoader(pairs, batch_sampler=[range(30), range(30, 40)]),
    ):
        assert_the_digits(read(given))
    subset = data.DataLoader(pairs, 4, sampler=data.SubsetRandomSampler(range(30, 40)))
    np.testing.assert_array_equal(read(subset).images, IMAGES[30:])
    with pytest.raises(cr.UserError, match="sampler"):
        read(data.DataLoader(pairs, 4, sampler=data.WeightedRandomSampler([1.0] * 40, 40)))


def test_an_image_folder_that_normalises_feeds_the_model_as_it_did(folder):
    torchvision = pytest.importorskip("torchvision")
    steps = torchvision.transforms

    def dataset(*first):
        last = [steps.Grayscale(), steps.ToTensor(), steps.Normalize([0.13], [0.3])]
        return torchvision.datasets.ImageFolder(folder, steps.Compose([*first, *last]))

    def model(normalised):
        return digit_logits(normalised * 0.3 + 0.13)

    found = cr.evaluate(model, dataset(), THREAT, attacks=["pgd"], class_names=NAMES)
    assert found.accuracy == support.evaluate().accuracy
    assert cr.verify(found, model, dataset())
    with pytest.raises(cr.UserError, match="augmentation"):
        read(dataset(steps.RandomRotation(20)))
