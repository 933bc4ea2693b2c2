"""Which records each host reads, and in which order."""

import numpy as np
import pytest
import tensorflow as tf
from support.fake_stores import UNCHANGED, Indexed, Sharded, Stream, make_split

from kcv_train.data.pipeline.order import Order

FILES = [str(number).encode() for number in range(103)]
STORES = {
    "indexed": lambda: Indexed(FILES),
    "sharded": lambda: Sharded(FILES, [30, 0, 41, 2, 30]),
    "one shard": lambda: Sharded(FILES, [103]),
}
each_store = pytest.mark.parametrize("store", STORES.values(), ids=STORES)


def training(split, steps, start=0, config=UNCHANGED, batch=12, **hosts):
    order = Order(split, config, batch, len(split) // batch * batch, True, **hosts)
    batches = list(order.endless(start).take(steps).as_numpy_iterator())
    records, files, labels = map(np.array, zip(*batches, strict=True))
    assert (files.astype(int) == records).all()
    if split.labels is not None:
        assert (labels.argmax(2) == split.labels[np.searchsorted(split.records, records)]).all()
    return records


@each_store
def test_epochs_of_a_subset_differ_repeat_nothing_and_can_be_entered_anywhere(store):
    split = make_split(store(), records=np.arange(1, 103, 2))
    tf.random.set_seed(1)
    records = training(split, 24)
    epochs = records.reshape(6, 48)
    assert all(len(set(epoch)) == 48 for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 6
    assert set(epochs.ravel()) == set(split.records)
    tf.random.set_seed(2)
    np.testing.assert_array_equal(training(split, 7, start=6), records[6:13])
    assert (training(split, 4, config=UNCHANGED.replace(seed=1)) != records[:4]).mean() > 0.8


@each_store
def test_hosts_train_on_disjoint_shares(store):
    split = make_split(store())
    shares = [training(split, 16, host=host, hosts=3) for host in range(3)]
    together = np.concatenate(shares, axis=1)
    assert [len(set(epoch)) for epoch in together.reshape(2, 96)] == [96, 96]
    if isinstance(split.store, Indexed):
        np.testing.assert_array_equal(together, training(split, 16))


@pytest.mark.parametrize("store", [*STORES.values(), lambda: Stream(FILES, np.arange(103) % 3)])
@pytest.mark.parametrize("records", [[50], range(3, 90, 2)])
def test_one_pass_has_every_record_once_over_all_hosts(store, records):
    split = make_split(store(), records=list(records))
    orders = [Order(split, UNCHANGED, 6, len(split), False, host, 2) for host in range(2)]
    met = np.array([[batch[0] for batch in one.once(tf.data.Dataset.range(1))] for one in orders])
    assert met.shape == (2, -(-len(split) // 6), 3)
    assert sorted(met[met >= 0]) == list(records)


def test_a_host_opens_only_the_shards_of_its_share():
    store = Sharded(FILES[:96], [12] * 8)
    order = Order(make_split(store), UNCHANGED, 12, 96, True, 1, 4)
    met = np.array([batch[0] for batch in order.once(tf.data.Dataset.range(1))])
    assert sorted(store.opened) == sorted(set(met.ravel() // 12))
    assert len(store.opened) == 2


def test_class_sorted_shards_give_mixed_batches_from_a_small_buffer():
    store = Sharded([str(number).encode() for number in range(1200)], [100] * 12)
    store.mean_bytes, store.max_open_shards = 1e5, 6
    split = make_split(store, labels=np.arange(1200) // 100)
    records = training(split, 50, config=UNCHANGED.replace(shuffle_buffer_mb=1), batch=24)
    assert min(len(set(batch // 100)) for batch in records) >= 6
    assert len(set(records[:20].ravel() // 100)) == 6
    # A buffer of ten records cannot bring one forward by more than that.
    assert (records[0] % 100).max() <= (24 + 10) // 6


@each_store
def test_balanced_sampling_draws_classes_equally_and_wastes_no_example(store):
    split = make_split(store(), labels=np.repeat([0, 1, 2], [90, 10, 3]))
    config = UNCHANGED.replace(balanced_sampling=True)
    records = training(split, 16, config=config)
    for epoch in records.reshape(2, 96):
        assert np.bincount(split.labels[epoch]).tolist() == [32, 32, 32]
        assert len(set(epoch)) == 32 + 10 + 3
    np.testing.assert_array_equal(training(split, 4, start=9, config=config), records[9:13])


def test_a_stream_is_shuffled_and_shared_between_hosts():
    split = make_split(Stream(FILES[:96], np.arange(96) % 3))
    first, second = (training(split, 16, host=host, hosts=2).reshape(2, 48) for host in range(2))
    assert sorted([*first[0], *second[0]]) == list(range(96))
    assert (first[0] != first[1]).mean() > 0.8
