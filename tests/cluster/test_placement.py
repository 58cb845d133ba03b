import random

import pytest

from tensorway import UsageError, _native
from tensorway.cluster.address import parse_cache_address
from tensorway.cluster.member_list import Member, MemberList, owned_throughout
from tensorway.cluster.static_list import new_id


def owners(placement, count):
    """Each key's owner."""
    return [_native.Batch(b"", [f"key-{n}"]).by_owner(placement)[0].member for n in range(count)]


def test_shares_follow_the_weights():
    members = [(number + 1, (number % 4 + 1) << 30) for number in range(20)]
    parts = _native.Batch(b"", [f"key-{n}" for n in range(200_000)]).by_owner(_native.Placement(members))
    parts.sort(key=lambda part: part.member)
    assert [len(part) for part in parts] == pytest.approx([4000 * (number % 4 + 1) for number in range(20)], rel=0.06)


def test_a_new_member_takes_its_share_and_no_other_key_moves():
    chance = random.Random(1)
    members = [(chance.getrandbits(53), 1 << 30) for _ in range(10)]
    before, after = owners(_native.Placement(members[:9]), 5000), owners(_native.Placement(members), 5000)
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved) == {9}
    assert len(moved) == pytest.approx(500, rel=0.15)


def test_even_weights_place_keys_as_nearly_even_ones_do():
    even = [(number, 1 << 50) for number in range(1, 8)]
    assert owners(_native.Placement(even), 3000) == owners(_native.Placement([*even[:-1], (7, (1 << 50) + 1)]), 3000)


def test_every_release_places_keys_alike():
    weights = {"a:7411": 1 << 30, "b:7411": 2 << 30, "c:7411": 3 << 30}
    member_list = MemberList(
        tuple(Member(new_id(address, set()), address, weight) for address, weight in weights.items())
    )
    assert "".join(map(str, owners(member_list.placement(), 40))) == "1122212202121211112121221021201112222102"


def test_a_node_keeps_only_what_it_owned_in_every_revision():
    me, other, visitor = Member(1, "a:1", 5), Member(2, "b:1", 5), Member(3, "c:1", 9)
    history = [MemberList((me, other)), MemberList((me, other, visitor)), MemberList((Member(1, "a:1", 3), other))]
    throughout = [
        not any(each) for each in zip(*(owners(member_list.placement(), 500) for member_list in history), strict=True)
    ]
    kept = [owner == 0 for owner in owners(owned_throughout(1, history), 500)]
    assert all(owned for owned, is_kept in zip(throughout, kept, strict=True) if is_kept)
    assert sum(kept) > 60
    assert owned_throughout(3, history) is None


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("etcd://127.0.0.1:2379", "etcd://HOST:PORT/NAME"),
        ("etcd://127.0.0.1:2379/a/b", "etcd://HOST:PORT/NAME"),
        ("etcd://127.0.0.1/name", "HOST:PORT"),
        ("etcd://me:secret@127.0.0.1:2379/name", "TENSORWAY_ETCD_USER"),
        (",".join(f"n{number}:1" for number in range(5000)), "the limit is 4,096"),
    ],
    ids=range(5),
)
def test_a_bad_address_is_named(address, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        parse_cache_address(address)
    assert "secret" not in str(raised.value)


def test_an_address_reads_as_people_type_it():
    assert str(parse_cache_address(" ETCD://A:2379, b:2379/Prod/\r\n")) == "etcd://a:2379,b:2379/Prod"
