import re

import numpy as np
import pytest

import tf_crobust as cr
from pipelines import program, shared_flags
from tests.support import ROOT
from tf_crobust.models.keras import keras_files
from tf_crobust.runtime import compat
from tf_crobust.training import recipes
from tf_crobust.training.network_source import make_network

MODELS = sorted((ROOT / "tf_crobust" / "models" / "shipped").glob("*.keras"))
LEAST_ACCURACY = {
    "mnist_composition": 0.96,
    "mnist_certified_small_noise": 0.97,
    "mnist_certified": 0.93,
}
needs_keras_3 = pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 refuses Keras 3's archives")
each_model = pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)


@each_model
def test_it_is_small_and_holds_no_code(path):
    assert path.stat().st_size <= (10_000_000 if "cifar10" in path.name else 5_000_000)
    assert keras_files.holds_only_stock_layers(path)


@needs_keras_3
@each_model
def test_its_flag_file_builds_the_same_network_and_a_model_of_digits_reads_them(path):
    shape = (28, 28, 1) if path.stem in LEAST_ACCURACY else (32, 32, 3)
    values = shared_flags.Flags()
    shared_flags.define_training(values)
    program.parse(values, [f"--flagfile={path.with_suffix('.flags')}", "--output_dir=unused"])
    config = recipes.fill_in(shared_flags.train_config(values), shape, 55_000)
    built = make_network(config, shape, 10)
    stored = keras_files.load_network(path)
    built.set_weights(stored.get_weights())
    images, labels = cr.data.open_source(cr.DataConfig("mnist_5k")).read("test", 0, 500)
    images = np.resize(images, (500 if shape[2] == 1 else 4, *shape))
    logits = stored(images / np.float32(255)).numpy()
    np.testing.assert_allclose(built(images / np.float32(255)), logits, atol=1e-4)
    if path.stem in LEAST_ACCURACY:
        assert np.mean(logits.argmax(1) == labels) > LEAST_ACCURACY[path.stem]


@pytest.mark.slow
@needs_keras_3
def test_the_certified_model_has_proofs_that_verify(tmp_path):
    examples = cr.data.open_source(cr.DataConfig("mnist_5k")).read("test", 0, 1)
    proofs = cr.certify("mnist_certified_small_noise", *examples, output_dir=tmp_path)
    assert cr.Results.load(tmp_path).threat == cr.ThreatModel(0.1)
    assert proofs.proved["composition"].all()
    assert cr.verify(tmp_path, None, *examples)


@pytest.mark.slow
@needs_keras_3
def test_standard_keeps_its_strength_on_the_best_shipped_model():
    examples = cr.data.open_source(cr.DataConfig("mnist_5k")).first("test", 30)
    attacks, options = ["standard", "pgd_comp_rt"], {"threats": ["composition"], "effort": 0.5}
    found = cr.evaluate("mnist_composition", *examples, attacks=attacks, **options)
    assert found.verdicts["robust_composition"].sum() <= 21 < found.verdicts["pgd_comp_rt"].sum()


@pytest.mark.slow
@needs_keras_3
def test_the_bounds_of_a_certified_model_guide_the_attacks_by_default():
    examples = cr.data.open_source(cr.DataConfig("mnist_5k")).read("test", 0, 2)
    found = cr.evaluate("mnist_certified_small_noise", *examples, effort=0.05)
    assert {"bounds_for_rt", "bounds_for_composition"} <= {stage["name"] for stage in found.stages}
    assert found.certified == {}


@needs_keras_3
def test_a_shipped_model_is_not_measured_on_digits_that_trained_it():
    with pytest.raises(cr.UserError, match="Every image of mnist_5k trained the model"):
        cr.evaluate("mnist_composition", "mnist_5k", attacks=["none"], num_examples=4)


@each_model
def test_its_card_has_its_threat_its_figures_and_its_command(path):
    card = cr.models.card(path.stem)
    assert f"--epsilon={cr.ThreatModel(**card['threat']).epsilon} " in card["command"]
    assert re.findall(r"--defense=(\S+)", card["command"])[-1] == card["defense"]
    for start in re.findall(r"--init_from=(\S+)", card["command"]):
        assert f"--output_dir={start} && crobust train " in card["command"]
    figures = card["figures"]
    for threat, proved in figures.get("certified_accuracy", {}).items():
        assert proved <= figures["robust_accuracy"][threat] <= figures["clean"]
