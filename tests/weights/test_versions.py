"""What publishers and subscribers promise, on one node."""

import concurrent.futures
import random
import resource

import psutil
import pytest
import torch
from weights.models import blank, clone, digest_of, model, nbytes, same, step, stored_bytes
from weights.victim import fork, was_killed

import tensorway
from support import KIB, MIB, fill, present
from tensorway import UsageError, VersionError
from tensorway.weights import Publisher, Subscriber, WeightsError, catalog, staging

DTYPES = "bool uint8 int16 uint32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64 complex64 complex128"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def test_a_subscriber_that_holds_a_recent_version_fetches_only_what_changed(is_remote, out, source, opened):
    state = model()
    replica = blank(state)
    first = out.publish(state)
    assert (first.number, first.nbytes, first.delta_bytes) == (1, nbytes(state), nbytes(state))
    assert source.load_into(replica).fetched_bytes == nbytes(state)
    addresses = [each.data_ptr() for each in replica.values()]
    for number in (2, 3):
        published = out.publish(step(state, number))
        loaded = source.load_into(replica)
        assert (loaded.number, loaded.digest) == (number, digest_of(state))
        assert loaded.fetched_bytes == published.delta_bytes < 0.003 * nbytes(state)
        assert same(replica, state)
    assert [each.data_ptr() for each in replica.values()] == addresses
    assert source.load_into(replica).fetched_bytes == out.publish(state).delta_bytes == 0

    missed = sum(out.publish(step(state, seed)).delta_bytes for seed in range(5))
    assert opened(Subscriber).load_into(replica).fetched_bytes == missed
    assert same(replica, state)
    assert same(dict(source.tensors()), state)


@pytest.mark.parametrize("device", DEVICES)
def test_every_dtype_arrives_bit_for_bit_whole_and_by_delta(out, source, device):
    generator = torch.Generator().manual_seed(0)
    memory = {name: torch.randint(256, (7, 48 * 16), dtype=torch.uint8, generator=generator) for name in DTYPES.split()}
    special = torch.tensor([0.0, float("nan"), float("inf")] * 99)

    def state():
        made = {name: each.to(device).view(getattr(torch, name)) for name, each in memory.items()}
        return made | {"special": special, "empty": torch.empty(0, 3), "conjugate": made["complex64"].conj()}

    replica = {name: each.to(device) for name, each in blank(state()).items()}
    for number in (1, 2):
        published = out.publish(state())
        assert (published.delta_bytes < 500) == (number == 2)
        source.load_into(replica)
        for loaded in (replica, dict(source.tensors())):
            assert same(*({name: each.cpu() for name, each in tensors.items()} for tensors in (loaded, state())))
        special[:2] = -special[:2]
        for each in memory.values():
            each[3, 5] ^= 0x81


@pytest.mark.parametrize(("learning_rate", "most"), [(1e-6, 0.005), (1e-5, 0.015)])
def test_a_step_of_adamw_costs_a_small_share_of_the_model(out, source, learning_rate, most):
    torch.manual_seed(0)
    master = torch.nn.Linear(576, 1536, bias=False)
    # About the spread of SmolLM2-135M's matrices, and from a checkpoint in bfloat16.
    master.weight.data = (0.2 * torch.randn_like(master.weight)).bfloat16().float()
    optimizer = torch.optim.AdamW(master.parameters(), lr=learning_rate)
    out.publish(replica := {"weight": master.weight.detach().bfloat16()})
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(master(torch.randn(32, 576)), torch.randint(1536, (32,))).backward()
        optimizer.step()
        out.publish(state := {"weight": master.weight.bfloat16()})
        assert 0 < source.load_into(replica).fetched_bytes < most * nbytes(state)
        assert same(replica, state)


def test_strides_change_neither_the_digest_nor_the_delta(out, source):
    state = model()
    turned = {name: each.t().contiguous().t() for name, each in state.items()}
    assert out.publish(turned).digest == digest_of(dict(reversed(state.items())))
    wide = {name: torch.zeros(*each.shape, 2, dtype=each.dtype) for name, each in state.items()}
    replica = {name: each[..., 0] for name, each in wide.items()}
    source.load_into(replica)
    assert out.publish(step(state, 1)).delta_bytes == source.load_into(replica).fetched_bytes < 0.003 * nbytes(state)
    assert same(replica, state)
    assert not any(each[..., 1].any() for each in wide.values())


def test_the_digest_covers_names_dtypes_shapes_and_bytes():
    zeros = torch.zeros(4, 4)
    others = [
        {"b": zeros},
        {"a": zeros.int()},
        {"a": zeros.view(2, 8)},
        {"a": -zeros},
        {"a": zeros, "b": torch.empty(0)},
    ]
    assert len({digest_of(each) for each in ({"a": zeros}, *others)}) == 6


@pytest.mark.parametrize("published_tied", [False, True])
@pytest.mark.parametrize("loaded_tied", [False, True])
def test_tied_tensors_are_stored_once_and_changed_once(node, out, source, published_tied, loaded_tied):
    def with_head(tensors, tied):
        return tensors | {"head": tensors["embed"] if tied else tensors["embed"].clone()}

    state = model(mib=2)
    replica = with_head(blank(state), loaded_tied)
    for number in (1, 2):
        assert out.publish(with_head(step(state, number), published_tied)).digest == digest_of(with_head(state, False))
        source.load_into(replica)
        assert same(replica, with_head(state, False))
    assert stored_bytes(node.address) // (2 * MIB - 4 * KIB) == 2 - published_tied


def test_a_further_name_for_a_tied_tensor_costs_only_the_delta(out, source):
    state = model(mib=1)
    out.publish(state)
    step(state, 1)
    assert out.publish(state | {"a_head": state["embed"]}).delta_bytes < 0.003 * nbytes(state)
    with pytest.raises(UsageError, match="a_head is missing here"):
        source.load_into(blank(state))


def test_tensors_that_overlap_are_right_or_refused(out, source):
    def views(fused):
        return {"qkv": fused, "q": fused[:20], "column": fused[:, 3]}

    state = {"fused": model()["layer.weight"]}
    replica = views(torch.zeros_like(state["fused"]))
    for number in (1, 2):
        out.publish(views(step(state, number, share=0.05)["fused"]))
        source.load_into(replica)
        assert same(replica, views(state["fused"]))
    out.publish(views(state["fused"]) | {"q": torch.ones_like(replica["q"])})
    with pytest.raises(WeightsError, match=r"shares memory.*partly written"):
        source.load_into(replica)
    out.publish({"a": torch.ones(3), "b": torch.zeros(3)})
    with pytest.raises(UsageError, match="Untie"):
        source.load_into(dict.fromkeys("ab", torch.empty(3)))


def test_tensors_that_hold_anything_else_are_found_out(out, source):
    state = model()
    out.publish(state)
    source.load_into(replica := blank(state))
    replica["embed"].view(torch.int16)[-1, -1] ^= 1
    delta_bytes = out.publish(step(state, 1)).delta_bytes
    assert delta_bytes < source.load_into(replica).fetched_bytes < nbytes(state) / 2
    assert same(replica, state)


def test_a_model_can_be_loaded_while_it_needs_gradients_or_is_for_inference(out, source):
    trained, layer = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    out.publish(dict(trained.named_parameters()))
    loss = layer(torch.ones(1, 4, requires_grad=True)).sum()
    source.load_into(layer.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with torch.inference_mode():
        frozen = {"weight": torch.empty(4, 4).t(), "bias": torch.empty(4)}
    source.load_into(frozen)
    assert same(layer.state_dict(), trained.state_dict())
    assert same(frozen, trained.state_dict())


def test_what_changed_too_much_goes_whole_and_many_deltas_give_way_to_it(out, source):
    state = model(mib=1) | {"frozen": torch.zeros(64 * MIB // 1024, 64)}
    trained = {"embed": state["embed"]}
    out.publish(state)
    source.load_into(replica := blank(state))
    state["embed"].copy_(model(seed=1, mib=1)["embed"])
    assert out.publish(state).delta_bytes == source.load_into(replica).fetched_bytes == nbytes(trained)
    deltas = sum(out.publish(state).delta_bytes for seed in range(8) if step(trained, seed, share=0.9))
    assert nbytes(trained) == source.load_into(replica).fetched_bytes < deltas
    assert same(replica, state)


@pytest.mark.parametrize("keep", [1, 3])
def test_the_kept_versions_load_from_any_other_after_any_changes(is_remote, node, opened, monkeypatch, keep):
    monkeypatch.setattr(staging, "_MOST_VERSIONS_BEHIND", 5)
    chance, source, out = random.Random(keep), opened(Subscriber), opened(Publisher, keep=keep)
    states, replica = {0: model(mib=1)}, model(seed=9, mib=1)
    for number in range(1, 41):
        change = chance.choice(["step"] * 5 + ["nothing", "replace", "go back", "restart"])
        state = states[number] = clone(states[max(0, number - 2)] if change == "go back" else states[number - 1])
        if change == "step":
            step(state, number, share=chance.choice([0.002, 0.2]))
        elif change == "replace":
            name = chance.choice(list(state))
            state[name] = model(seed=number, mib=1)[name]
        elif change == "restart":
            out.close()
            out = opened(Publisher, keep=keep)
        assert out.publish(state).number == number
        for kept in range(max(1, number - keep + 1), number + 1):
            assert same(dict(source.tensors(version=kept)), states[kept])
        wanted = chance.randint(max(1, number - keep + 1), number)
        assert source.load_into(replica, version=wanted).number == wanted
        assert same(replica, states[wanted])
        assert stored_bytes(node.address) < (keep + 1.5) * nbytes(state)
    for gone in (40 - keep, 41):
        with pytest.raises(WeightsError, match=f"no version {gone}. It keeps {41 - keep} to 40"):
            source.load_into(replica, version=gone)
    # Nothing was left for a new publisher to sweep.
    before = stored_bytes(node.address)
    out._sweep(out._repository.keys())
    assert stored_bytes(node.address) == before


def test_only_deltas_go_to_a_node_on_another_host_and_beside_one_there_is_no_second_copy(is_remote, node, out):
    state = model()
    out.publish(state)
    with tensorway.connect(node.address, timeout=20) as cache:
        before = cache.stats()
        for seed in range(3):
            out.publish(step(state, seed))
        moved = sum(cache.stats()[name] - before[name] for name in ("written_bytes", "read_bytes"))
    assert (moved < 0.02 * nbytes(state)) == bool(out._carried.copies) == is_remote
    assert stored_bytes(node.address) < 1.02 * nbytes(state)


def test_a_subscriber_needs_little_memory_beyond_its_tensors(node, out):
    # Tied, so that a small node holds them. The subscriber's are strided, which takes the most memory.
    one = model(mib=16)["embed"]
    state = {f"layer{number}": one for number in range(20)}
    for seed in (1, 2):
        out.publish(state)
        step({"one": one}, seed)

    def follow():
        replica = {name: torch.zeros(one.shape[::-1], dtype=one.dtype).t() for name in state}
        with Subscriber("policy", node.address) as source:
            source.load_into(replica, version=3, wait=0)  # Maps the node's memory, which counts as resident.
            before = psutil.Process().memory_info().rss
            assert source.load_into(replica, version=1).fetched_bytes >= nbytes(state) > 300 * MIB
            assert source.load_into(replica).fetched_bytes < 0.003 * nbytes(state)
            assert sum(each.nbytes for _, each in source.tensors()) == nbytes(state)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB - before < 256 * MIB

    assert not was_killed(fork(follow))


def test_kept_versions_outlast_a_flood_and_a_restart(node, out, source):
    states = [model(), step(model(), 1)]
    for state in states:
        out.publish(state)
    with tensorway.connect(node.address, timeout=20) as cache:
        fill(cache, "flood", 300, MIB)
    node.kill()
    node.start()
    assert all(same(dict(source.tensors(version=number)), state) for number, state in enumerate(states, 1))


def test_a_version_that_cannot_fit_is_refused_and_loses_nothing(node, out, source):
    state = model(mib=36)
    out.publish(state)
    before = stored_bytes(node.address)
    with tensorway.connect(node.address, timeout=20) as cache:
        others = fill(cache, "other", 80, MIB)
        with pytest.raises(WeightsError, match=r"no room.*nothing was published.*--memory"):
            out.publish({"huge": torch.zeros(70 * MIB, dtype=torch.uint8)})
        assert present(cache, others) == others
    with pytest.raises(WeightsError, match="no room"):
        out.publish(model(seed=1, mib=36))
    assert stored_bytes(node.address) == before
    # A delta needs no room for a second whole version.
    assert out.publish(step(state, 1)).number == 2
    assert same(dict(source.tensors()), state)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("scale"), r"scale is missing here and bfloat16\[\] there"),
        (lambda state: state.update(more=torch.ones(2)), r"more is float32\[2\] here and missing there"),
        (lambda state: state.update(scale=torch.zeros((), dtype=torch.float16)), "scale is float16"),
        (lambda state: state.update({"layer.weight": state["layer.weight"].view(33, 64)}), r"\[33, 64\] here"),
    ],
)
def test_other_names_dtypes_or_shapes_are_refused_before_anything_changes(out, source, change, cause):
    out.publish(model(mib=1))
    change(replica := model(seed=1, mib=1))
    before = clone(replica)
    with pytest.raises(UsageError, match=cause):
        source.load_into(replica)
    assert same(replica, before)


def test_the_tensors_may_differ_from_one_version_to_the_next(out, source):
    states = [model(mib=1), model(mib=1) | {"added": torch.ones(5)}]
    assert [out.publish(state).delta_bytes for state in states] == [nbytes(states[0]), 20]
    assert all(same(dict(source.tensors(version=number)), state) for number, state in enumerate(states, 1))


def test_wait_gives_the_next_version_or_none(node, out, source):
    state, replica = model(mib=1), model(seed=1, mib=1)
    with pytest.raises(WeightsError, match="Nothing is published as 'policy'"):
        source.load_into(replica)
    assert source.load_into(replica, wait=0.05) is None
    with concurrent.futures.ThreadPoolExecutor() as threads:
        for number in (1, 2):
            waiting = threads.submit(source.load_into, replica, wait=40)
            out.publish(step(state, number))
            assert waiting.result().number == number
            assert source.load_into(replica, wait=0) is None
        waiting = threads.submit(source.load_into, replica, version=4, wait=40)
        out.publish(model(seed=3, mib=1))
        out.publish(state)
        assert waiting.result().number == 4
    out.close()
    catalog.remove("policy", node.address)
    with Publisher("policy", node.address) as again:
        again.publish(step(state, 5))
    assert source.load_into(replica, wait=40).number == 1
    assert same(replica, state)


def test_a_reader_finishes_its_version_while_newer_ones_come(out, source):
    state = {f"layer{number}": each for number in range(3) for each in [model(seed=number, mib=17)["embed"]]}
    out.publish(state)
    first, reading = clone(state), source.tensors()
    read = dict([next(reading)])
    out.publish(step(state, 1))
    assert same(read | dict(reading), first)


def test_bad_arguments_are_refused_with_their_cause(node, out, source):
    out.publish({"a": torch.ones(2)})
    for call, error, cause in [
        (lambda: Publisher("a b", node.address), UsageError, "letters, digits"),
        (lambda: Subscriber(None, node.address), TypeError, "named by a str"),
        (lambda: Publisher("a", node.address, keep=0), UsageError, "keep is 0"),
        (lambda: Publisher("a", node.address, replicas=0), UsageError, "replicas is 0"),
        (lambda: out.publish({}), UsageError, "no tensors"),
        (lambda: out.publish(torch.nn.Linear(1, 1)), TypeError, r"state_dict\(\)"),
        (lambda: out.publish({"a": [1.0]}), TypeError, "'a' is a list"),
        (lambda: out.publish({"a": torch.ones(2, device="meta")}), TypeError, "no memory"),
        (lambda: out.publish({"a": torch.ones(2).to_sparse()}), TypeError, "sparse"),
        (lambda: source.load_into({"a": torch.ones(1).expand(2)}), UsageError, "overlapping"),
        (lambda: source.load_into({"a": torch.ones(6).unfold(0, 3, 1)}), UsageError, "overlapping"),
        (lambda: source.load_into({"a": torch.ones(2)}, version=0), UsageError, "from 1"),
        (lambda: source.load_into({"a": torch.ones(2)}, wait=-1), UsageError, "wait"),
        (lambda: (out.close(), out.publish({"a": torch.ones(2)})), UsageError, "publisher is closed"),
        (lambda: (source.close(), source.tensors()), UsageError, "subscriber is closed"),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_a_newer_format_is_refused(source):
    source._repository.put_records([source._repository.key("manifest", 1)], [b"\x02"])
    with pytest.raises(VersionError, match="Upgrade"):
        source.tensors()


@pytest.mark.parametrize("is_one_publisher", [True, False])
def test_deltas_for_late_subscribers_give_way_to_new_versions(start_node, opened, is_one_publisher):
    node = start_node("--quota", "weights=18MiB", memory="32MiB")
    state = {f"layer{seed}": model(seed, mib=1)["embed"] for seed in range(15)}
    late, replica, out = opened(Subscriber, address=node.address), blank(state), opened(Publisher, address=node.address)
    for number in range(1, 14):
        assert out.publish(step(state, number, 0.05)).number == number
        if number % 6 == 1:
            late.load_into(replica)
            assert same(replica, state)
        if not is_one_publisher:
            out.close()
            out = opened(Publisher, address=node.address)


def test_a_version_that_would_leave_no_room_to_go_on_is_refused(is_remote, start_node):
    def part(kib, seed=0):
        return model(seed, mib=1)["embed"].view(-1)[: kib * KIB // 2]

    address = start_node("--quota", "weights=2MiB", memory="8MiB").address
    state = {f"layer{seed}": part(400, seed) for seed in range(3)}
    with Publisher("policy", address) as out, Subscriber("policy", address) as source:
        with pytest.raises(WeightsError, match="no room"):
            out.publish(state | {"more": part(600)})
        assert stored_bytes(address) == 0
        out.publish(state)
        with pytest.raises(WeightsError, match="no room"):
            out.publish(state | {"layer0": part(400, seed=9), "more": part(100)})
        # These deltas add up to more than the room that the model leaves.
        deltas = sum(out.publish(step(state, seed, share=0.2)).delta_bytes for seed in range(12))
        assert nbytes(state) + deltas > 2 * MIB
        assert same(dict(source.tensors()), state)


def test_a_new_subscriber_fetches_only_the_small_tensors_that_it_lacks(start_node, opened):
    address, state = start_node(memory="160MiB").address, {}
    out, source = opened(Publisher, address=address), opened(Subscriber, address=address)
    for layer in range(24):
        state |= {f"{layer}.adapter": torch.ones(8), f"{layer}.weight": torch.ones(MIB * 3 // 4) * layer}
    out.publish(state)
    replica = {name: torch.zeros(8) if "adapter" in name else tensor.clone() for name, tensor in state.items()}
    assert source.load_into(replica).fetched_bytes == 24 * 32
