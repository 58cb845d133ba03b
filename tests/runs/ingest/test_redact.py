import collections
import json
import os
import random
import shlex
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs.rows import IDS, KEYWORDS, run

from tensorway.runs import write_run
from tensorway.runs.ingest.redact import redact as redact_and_name

# Put together here, so that scanners do not take them for real ones.
HUB_TOKEN = "hf" + "_" + "leak" * 8
PEM = "-----BEGIN RSA PRIVATE" + " KEY-----\nleakAAAA\nleakBB==\n-----END RSA PRIVATE KEY-----"
SECRETS = {
    "HF_TOKEN": "leak1",
    "AWS_SECRET_ACCESS_KEY": "leak/2+x=",
    "WANDB_API_KEY": "leak3",
    "PGPASSWORD": "two leak words",
    "db_pass": "leak'\"quotes",
    "MYSQL_PWD": "leak6",
    "githubToken": "leak7",
    "TLS_KEY": "leak8\nleak9 on a second line",
    "DEPLOY": PEM,
    "DATABASE_URL": "postgresql://team:p@ss/leak@db.internal:5432/runs",
    "REMOTE": "https://leakleak@git.internal/repo",
    "REDIS": "redis://:leak@cache:6379",
    "SIGNED": "https://store.internal/file?se=2025&sig=leak&sp=r",
    "ARGS": f"train --password leak --steps 5 {HUB_TOKEN}",
    "HEADER": "Authorization: Bearer leakleakleak",
    "NESTED": '{"client_secret": "leak"}',
    "PGPASS": "leak10",
    "AZURE_STORAGE_SAS": "leak11",
    "ONE_PASSWORD": '"a"leak',
    "http_proxy": "me:leak@proxy.internal:3128",
    "INDEX": "https://me@corp.internal:leak@index.internal/simple",
    "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Token leak",
    "SET_UP": "curl -u me:leak localhost && docker login -u me -p leak && wandb login leak",
    "COSMOS_PRIMARY_KEY": "x9Q2leakZ7k1Pq8R2w==",
    "ACME_KEY": "leak12",
    "HF_TOKEN_2": "leak13",
    "HFTOKEN": "leak14",
    "ACME_TOKEN": "our_team_leak",
    "TOKEN_FOR_ACME": "x9Q2leakZ7k1",
    "LONG_SECRET": "leak-0123456789",
    "LAST_COMMAND": "login leak-0123456789",
}
HARMLESS = {
    "PATH": "/usr/bin:/bin",
    "PWD": "/work",
    "TOKENIZERS_PARALLELISM": "false",
    "MAX_TOKENS": "4096",
    "XLA_FLAGS": "--xla_gpu_enable_triton_gemm=false --xla_dump_hlo_pass_re=spmd",
    "NCCL_IB_PKEY": "0x7fff",
    "IMAGE": "docker://ubuntu:22.04@sha256:0123",
    "HF_ENDPOINT": "https://mirror.internal:8443/models/a@main",
    "KEYBOARD": "us",
    "NUM_KEY_VALUE_HEADS": "8",
    "PAD_TOKEN": "[PAD]",
    "EOS_TOKEN_ID": "128009",
    "CKPT_KEY": "runs/llama/step_000100.pt",
    "SORT_KEY": "length",
    "TOTAL_TOKENS": "15000000000000",
    "TOKEN_DROP_POLICY": "probs",
    "HF_TOKEN_PATH": "/run/secrets/hub",
    "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/account.json",
}
SPELLINGS = {
    "json": json.dumps,
    "indented json": lambda env: json.dumps(env, indent=2),
    "repr": repr,
    "os.environ": lambda env: f"environ({env!r})",
    "pairs": lambda env: repr(list(env.items())),
    "kubernetes": lambda env: json.dumps([{"name": name, "value": value} for name, value in env.items()]),
    "lines": lambda env: "".join(f"{name}={value}\n" for name, value in env.items()),
    "windows lines": lambda env: "".join(f"{name}={value}\r\n" for name, value in env.items()),
    "exports": lambda env: "".join(f"declare -x {name}={json.dumps(value)}\n" for name, value in env.items()),
    "quoted exports": lambda env: "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items()),
    "a rank's lines": lambda env: "".join(f"0: {name}={value}\n" for name, value in env.items()),
    "indented": lambda env: "".join(f"  {name}: {value}\n" for name, value in env.items()),
    "tabs": lambda env: "".join(f"{name}\t{value}\n" for name, value in env.items()),
    "env -0": lambda env: "".join(f"{name}={value}\\u0000" for name, value in env.items()),
    "env's output": lambda env: repr("".join(f"{name}={value}\n" for name, value in env.items()).encode()),
    "os.environb": lambda env: repr({name.encode(): value.encode() for name, value in env.items()}),
    "ordered": lambda env: repr(collections.OrderedDict(env)),
    "tags": lambda env: json.dumps([{"Key": name, "Value": value} for name, value in env.items()]),
    "yaml": lambda env: "".join(f"- name: {name}\n  value: {json.dumps(value)}\n" for name, value in env.items()),
    "json twice": lambda env: json.dumps(json.dumps(env)),
    "cut json": lambda env: json.dumps(env)[:-1],
}


def redact(text, **options):
    return redact_and_name(text, **options)[0]


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_secrets_go_and_all_else_stays(spell):
    redacted = redact(spell(SECRETS | HARMLESS), environment=True)
    assert "leak" not in redacted
    assert all(text in redacted for text in (*SECRETS, *HARMLESS.values(), "db.internal:5432/runs", "--steps 5"))
    assert redact(redacted, environment=True) == redacted
    assert redact(spell(HARMLESS), environment=True) == spell(HARMLESS)


@pytest.mark.parametrize("separator", [" ", ",", ", ", ";"])
def test_variables_on_one_line_are_told_apart(separator):
    text = separator.join(["HF_TOKEN=leak", "A=1", "API_KEY=leak", "B=2"])
    assert redact(text, environment=True) == text.replace("leak", "[redacted]")


def test_a_configuration_keeps_its_tokenizer():
    config = {
        "tokenizer_path": "a",
        "eos_token_id": 2,
        "key_proj": "remat",
        "num_key_value_heads": 8,
        "time_per_token": 3,
    }
    assert json.loads(redact(json.dumps(config | {"hf_access_token": "x", "password": 1234}))) == config | {
        "hf_access_token": "[redacted]",
        "password": "[redacted]",
    }


SETTINGS = {
    "sort_key": "length",
    "metric_key": "eval_perplexity",
    "cache_key": "9f86d081884c7d65",
    "key": "train/top1_acc",
    "pad_token": "[PAD]",
    "eos_token": "<|im_end|>",
    "unk_token": "UNK",
    "think_token": "<think>",
    "salt": "model-a",
    "s3_key": "runs/2026/model.safetensors",
    "forward_pass": "fused",
    "signature": "serving_default",
    "NUM_KEY_VALUE_HEADS": 8,
    "use_auth_token": True,
    "secret_name": "hub-login",
    "best": "eval_perplexity",
    "user_token": "<|user|>",
    "user_key": "user_id",
    "pooling_token": "last",
    "model_key": "Qwen3-235B-A22B-Instruct",
    "class_key": "LlamaForCausalLM",
    "layout_key": "bf16_tp8pp2dp4",
    "score_key": "pass@1",
    "ckpt_key": "ckpt/20260101123456/a.pt",
    "tests_pass": 12,
}


@pytest.mark.parametrize("spelling", ["json", "repr", "lines", "indented", "cut json"])
def test_a_configuration_loses_its_secrets_and_nothing_else(spelling):
    secrets = {"hub_token": "leak", "wandb_key": "leak", "db_pass": "leak", "acme_key": "x9Q2leakZ7k1", "token": "leak"}
    spell = SPELLINGS[spelling]
    assert redact_and_name(spell(SETTINGS)) == (spell(SETTINGS), [])
    assert redact_and_name(spell(secrets | SETTINGS)) == (
        spell(dict.fromkeys(secrets, "[redacted]") | SETTINGS),
        [*secrets],
    )


@pytest.mark.parametrize(
    ("letters", "groups"),
    [
        ("0123456789abcdef", [16]),
        ("0123456789abcdef", [8, 4, 4, 4, 12]),
        (string.ascii_lowercase, [16]),
        (string.ascii_lowercase, [4] * 4),
        (string.ascii_uppercase + "234567", [16]),
        (string.ascii_uppercase + string.digits, [5] * 5),
        (string.ascii_letters + string.digits + "-_", [22]),
    ],
    ids=["hex", "uuid", "lower case", "app password", "base32", "licence", "base64"],
)
def test_a_generated_key_goes_under_a_doubtful_name(letters, groups):
    chance = random.Random(0)
    keys = ["-".join("".join(chance.choices(letters, k=size)) for size in groups) for _ in range(500)]
    assert [key for key in keys if key in redact(json.dumps({"acme_key": key}))] == []


def test_keys_in_a_list_or_dict_go_and_words_there_stay():
    def config(key):
        return json.dumps({"tokens": {"hub": key, "pad": "<pad>"}, "acme_key": [key, "input_ids"], "acme_pass": key})

    assert redact(config("x9Q2leakZ7k1Pq8R2w")) == config("[redacted]")
    assert "Summer" not in redact(json.dumps({"acme_pass": "Summer2024"}))


def test_a_secret_within_a_setting_goes():
    text = "SORT_KEY=" + "length " * 50 + "--password leak"
    assert redact(text, environment=True) == text.replace("leak", "[redacted]")


def test_a_secret_that_is_a_word_takes_no_metric_with_it(register):
    ledger = register()
    other = {
        "metric_key": "eval_perplexity",
        "password": "train_perplexity",
        "eval_perplexity": 7,
        "train_perplexity": 6,
    }
    stored = ledger.get(write_run(**KEYWORDS, other_metrics_in_json=other))
    assert stored.named_metrics == {"eval_perplexity": 7, "train_perplexity": 6}
    assert json.loads(stored.metrics_other) == other | {"password": "[redacted]"}


def test_a_write_says_what_it_redacted(register, cli):
    receipt = register().write([run(configs_env={"HF_TOKEN": "leak", "A": "1"}, logs_comments=SECRETS["REMOTE"])])
    assert str(receipt).startswith("Redacted HF_TOKEN in configs_env. Redacted a login in logs_comments. Stored ")
    told = cli("record", *IDS, "--chips", 8, "--comment", "api_key=leak").err
    assert told.startswith("note: Redacted api_key in logs_comments.\n")


@pytest.mark.parametrize(
    "text",
    [
        "wandb_api_key:\n  desc: null\n  value: leak\nsteps: 5",
        "client:\r\n  api_key: >-\r\n    leak\r\n\r\n    leak\r\n  steps: 5",
        "db_password: leak29fjq0Zm1aaB  # ours\ncommand: connect leak29fjq0Zm1aaB --steps 5",
        'train --password "-leak" --steps 5',
        "passwords:\n- leak\nsteps: 5",
        "password: my own leak\nsteps: 5",
        "train.py --hf-token \\\n  leak \\\n  --steps 5",
        "args:\n- --api-key\n- leak\n- --steps\n- 5",
        'args:\n  - "--api-key"\n  - "leak"\nsteps: 5',
        "wandb login --relogin --host https://wandb.internal leak && train --steps 5",
        "os.environ['WANDB_API_KEY'] = 'leak'; steps = 5",
    ],
)
@pytest.mark.parametrize("environment", [False, True])
def test_a_secret_goes_whole_wherever_its_lines_break(text, environment):
    redacted = redact(text, environment=environment)
    assert ("leak" in redacted, "steps" in redacted, redact(redacted)) == (False, True, redacted)


@pytest.mark.parametrize(
    "text", ["abfss://c4@account.internal/en", "hf_token: null  # set later", "token: 4096, loss: 2.3, lr: 0.1"]
)
def test_what_only_looks_like_a_secret_stays(text):
    assert redact(text) == text


def test_a_metric_of_words_keeps_its_name(register):
    ledger, named = register(), {"hf_generate_tokens_per_second": 1, "eval/hf_hellaswag_accuracy_norm": 2}
    ledger.write([run("a", named_metrics=named)])
    assert ledger.get("a").named_metrics == named


def test_a_tests_parameters_lose_their_secrets_in_a_metrics_name(register):
    ledger, names = register(), [f"test_password.py::test[postgresql://me:leak{each}@db/x]" for each in (1, 2)]
    receipt = ledger.write([run("a", named_metrics={names[0]: 1, names[1]: 2, f"test[{HUB_TOKEN}]": 3})])
    kept = "test_password.py::test[postgresql://me:[redacted]@db/x]"
    assert ledger.get("a").named_metrics == {kept: 1, f"_{kept}": 2, "test[[redacted]]": 3}
    assert "Redacted a login" in receipt.notes[0]


def test_a_comment_keeps_its_words():
    comment = "The first pass: slower, with a time per token: 3ms"
    assert redact(f"{comment}, my token: leak-0123456789") == f"{comment}, my token: [redacted]"


def test_no_secret_reaches_the_file(register, home, monkeypatch):
    ledger = register()
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    for environment in (os.environ, os.environb, str(os.environ)):
        run_id = write_run(**KEYWORDS, env_variables=environment, comment=SECRETS["REMOTE"], xla_flags=SECRETS["ARGS"])
        assert "WANDB_API_KEY" in ledger.get(run_id).configs_env
    assert b"leak" not in (home / "runs.sqlite").read_bytes()
    with pytest.raises(ValueError, match=r"env_variables\) is a dict, which is over"):
        write_run(**KEYWORDS, env_variables={"A_TOKEN": "leak", "B": "b" * 5_000_000})


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("ab =:,{}[]'\"\\\né"), st.sampled_from([json.dumps, repr]))
def test_any_value_of_a_secret_goes(value, spell):
    assert redact(spell({"A_TOKEN": f"x{value}", "B": "1"}), environment=True) == spell(
        {"A_TOKEN": "[redacted]", "B": "1"}
    )


@pytest.mark.parametrize(
    "piece",
    [
        "a.",
        "://a:",
        "TOKEN=",
        'key="\\',
        "[",
        "eyJ-",
        "-",
        " ",
        "-----BEGIN PRIVATE KEY-",
        "a:",
        "login ",
        "a(",
        "sort_key=",
    ],
)
def test_long_odd_text_is_read_in_one_pass(piece):
    # A pattern that starts again at each character would run into the suite's time limit.
    assert redact(piece * (150_000 // len(piece)), environment=True)[0] in (piece[0], "[")
