import codecs

import pytest

from tensorway.compat.eic.flags import Flags, read_flags
from tensorway.errors import UsageError

SAMPLE = """\
--eic_client_rpc_timeout_in_ms=5000
# 集群 settings
--eic_use_polling_mode
--eic_client_multi_net_local_interface_names=eth0;eth1
--eic_region_name="it's unclosed

--tensorway_transport=tcp
--tensorway_namespace=équipe
"""
EXPECTED = Flags(timeout_seconds=5.0, transport="tcp", namespace="équipe")


@pytest.fixture
def write(tmp_path):
    def make(content, name="main.flags"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return make


def test_no_file_and_an_empty_file_give_the_defaults(write):
    defaults = Flags(timeout_seconds=2.0, namespace="", transport="auto", token_file=None)
    assert read_flags(None) == read_flags("") == read_flags(write("")) == defaults


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_encodings_and_line_ends_do_not_change_the_flags(write, mark, encoding, newline):
    assert read_flags(write((mark + SAMPLE).replace("\n", newline).encode(encoding))) == EXPECTED


def test_a_comment_in_another_encoding_and_a_mark_in_the_middle_are_harmless(write):
    assert read_flags(write("# 配置\n".encode("gbk") + codecs.BOM_UTF8 + SAMPLE.encode())) == EXPECTED


@pytest.mark.parametrize(
    ("line", "namespace"),
    [
        ("-tensorway_namespace=team", "team"),
        ("tensorway_namespace=team", "team"),
        ("--tensorway-namespace team", "team"),
        ("\t--TENSORWAY_NAMESPACE = team  ", "team"),
        ("\u2013tensorway_namespace=\u201cteam\u201d", "team"),
        ("--tensorway_namespace=team  # was --tensorway_namespace=old", "team"),
        ("--tensorway_namespace=team#1=a", "team#1=a"),
        ("--tensorway_namespace='a b'", "a b"),
        ('--tensorway_namespace="a # --b" # "why"', "a # --b"),
        ("--tensorway_namespace=", ""),
        ("--tensorway_namespace= # none", ""),
        ("# --tensorway_namespace=team", ""),
    ],
)
def test_a_value_is_read_however_it_is_typed(write, line, namespace):
    assert read_flags(write(line)) == Flags(namespace=namespace)


def test_the_shorter_of_the_two_timeouts_holds(write):
    rpc, request = "--eic_client_rpc_timeout_in_ms", "--eic_client_kv_req_timeout_in_ms"
    assert read_flags(write(f"{rpc}=250\n{request}=9000")).timeout_seconds == 0.25
    assert read_flags(write(f"{rpc}=9000\n{request}=3000")).timeout_seconds == 3


def test_the_last_value_wins_across_nested_files(write):
    inner = write("--tensorway_namespace=inner\n--tensorway_transport=shm", "inner.flags")
    outer = write(f"--tensorway_namespace=outer\n--flagfile={inner}\n--tensorway_transport=tcp")
    assert read_flags(outer) == Flags(namespace="inner", transport="tcp")


def test_a_bad_value_that_is_replaced_does_no_harm(write):
    assert read_flags(write("--tensorway_transport=rdma\n--tensorway_transport=TCP")).transport == "tcp"


def test_a_file_may_be_included_twice_and_in_a_list(write):
    write("--tensorway_namespace=a", "a.flags")
    write("--tensorway_namespace=b\n--tensorway_transport=tcp", "b.flags")
    main = write("--flagfile=a.flags\n--flagfile=\n--flagfile=b.flags, a.flags")
    assert read_flags(main) == Flags(namespace="a", transport="tcp")


def test_a_relative_path_is_sought_in_the_working_directory_then_beside_the_file(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = write("--flagfile=more.flags\n--tensorway_token_file=token", "config/main.flags")
    write("--tensorway_namespace=beside", "config/more.flags")
    assert read_flags(main) == Flags(namespace="beside", token_file=tmp_path / "config/token")
    write("--tensorway_namespace=working", "more.flags")
    assert read_flags(main).namespace == "working"


def test_a_cycle_of_files_is_refused_at_the_line_that_closes_it(write, tmp_path):
    main = write("--flagfile=inner.flags")
    (tmp_path / "alias").symlink_to(main)
    write("\n--flagfile=alias", "inner.flags")
    with pytest.raises(UsageError, match=r"inner\.flags, line 2: --flagfile names .*includes itself"):
        read_flags(main)


@pytest.mark.parametrize("value", ["", "0", "-1", "5s", "2.5", "5,000", "9999999999"])
def test_a_bad_timeout_is_named_with_its_line(write, value):
    with pytest.raises(UsageError, match=f"line 2: --eic_client_rpc_timeout_in_ms is '{value}'"):
        read_flags(write(f"--other=1\r\n--eic_client_rpc_timeout_in_ms={value}"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("--tensorway_transport=rdma", "is 'rdma'. Choose auto, shm, tcp or ucx"),
        ("--tensorway_write_once=maybe", "Write true or false"),
        ("--tensorway_write_once\n--tensorway_replicas=0", "line 2.*a number from 1"),
        ("--tensorway_write_once=false\n--tensorway_replicas=2", "needs --tensorway_write_once"),
        ("--other=1 --tensorway_namespace=a", "shares its line with --tensorway_namespace"),
        ("--tensorway_namespace=a --other=1", "shares its line with --other"),
        ('--tensorway_namespace="team', "quotes do not enclose it"),
        ("--tensorway_namespace=équipe".encode("latin-1"), "not UTF-8"),
        ("--flagfile=gone.flags", r"line 1: --flagfile names .*gone\.flags, which cannot be read"),
        (b"\x7fELF\x02\x01\x01\0\0\0", "not a text file"),
        pytest.param("#" * (2 << 20), "up to 1 MiB", id="too large"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused_with_the_cause(write, content, cause):
    with pytest.raises(UsageError, match=cause):
        read_flags(write(content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"flag_file .*gone cannot be read \(No such file"):
        read_flags(tmp_path / "gone")


@pytest.mark.parametrize(("depth", "each"), [(2000, 1), (10, 10)], ids=["deep", "wide"])
def test_includes_are_bounded(write, depth, each):
    write("", "0")
    for level in range(depth):
        top = write("--flagfile=" + f"{level}," * each, str(level + 1))
    with pytest.raises(UsageError, match="more than 64 included files"):
        read_flags(top)
