import numpy as np
import tensorflow as tf

from tests import support
from tests.support import THREAT
from tf_crobust.data import InMemory, Pipeline


def batches(step=0, context=None, **options):
    numbered = InMemory(support.digits()[0], np.arange(40, dtype=np.int32))
    pipeline = Pipeline(numbered, THREAT, 8, **options)
    return list(pipeline.rest_of_epoch(step, context).as_numpy_iterator())


def order(found):
    return np.concatenate([batch["labels"] for batch in found]).tolist()


def test_order_depends_on_the_seed_and_the_epoch_alone():
    first = order(batches())
    assert sorted(first) == list(range(40))
    assert first == order(batches())
    assert order(batches(seed=1)) != first != order(batches(step=5))


def test_it_resumes_in_mid_epoch_with_the_same_draws():
    options = {"random_crop": True, "random_flip": True}
    np.testing.assert_equal(batches(7, **options), batches(5, **options)[2:])


def test_both_places_for_the_warp_get_the_same_candidates():
    plain, warped = batches()[0], batches(warp_candidates=True)[0]
    assert plain["transforms"].shape == (8, 10, 3)
    assert (np.abs(plain["transforms"]) <= THREAT.space.high).all()
    np.testing.assert_array_equal(plain["transforms"], warped["transforms"])
    expected = [support.scipy_warp(plain["images"][3], t) for t in plain["transforms"][3]]
    np.testing.assert_allclose(warped["warped"][3], expected, atol=1e-5)


def test_each_image_gets_its_own_crop_and_flip():
    seen = set()
    for batch in batches(random_crop=True, random_flip=True)[:1]:
        for image, place in zip(batch["images"], batch["labels"], strict=True):
            padded = np.pad(support.digits()[0][place] / 255, [(4, 4), (4, 4), (0, 0)])
            [match] = [
                (top, left, way)
                for top, left in np.ndindex(9, 9)
                for way in (1, -1)
                if np.allclose(padded[top : top + 14, left : left + 14][:, ::way], image)
            ]
            seen.add(match)
    assert len(seen) > 5
    assert {way for *_, way in seen} == {1, -1}


def test_workers_share_out_the_examples_and_draw_apart():
    first, second = (batches(context=tf.distribute.InputContext(2, worker, 2)) for worker in (0, 1))
    assert sorted(order(first) + order(second)) == list(range(40))
    assert not np.allclose(first[0]["transforms"], second[0]["transforms"])


def test_no_autotuner_can_stall_the_end_of_an_epoch():
    epoch = Pipeline(InMemory(*support.digits()), THREAT, 8).rest_of_epoch(0)
    assert epoch.options().autotune.enabled is False
