"""`tensorway runs register`: the ids that runs may name."""

import sys
from typing import Annotated, Any

import typer

from tensorway.cli.common import JsonOption, print_json, print_table
from tensorway.cli.runs.options import example, option, pairs, with_options
from tensorway.errors import UsageError
from tensorway.runs import Ledger
from tensorway.runs.ingest.chips import CHIPS, find_chip
from tensorway.runs.ledger import queries_of
from tensorway.runs.schema import TABLES
from tensorway.runs.text import plain
from tensorway.runs.unknown import did_you_mean

app = typer.Typer(no_args_is_help=True, help="Add or change an id that runs may name. Without an id, list them.")

IdArgument = Annotated[str | None, typer.Argument(metavar="ID", help="Leave it out to list what is registered.")]
Description = Annotated[str | None, option("TEXT", "A note for people.")]
SetOption = Annotated[list[str] | None, option("COLUMN=VALUE", "Any other column. Repeatable.", "--set")]


@app.command(epilog=example("register model llama3-8b --billions 8"))
@with_options
def model(
    ledger: Ledger,
    key: IdArgument = None,
    name: Annotated[str | None, option("TEXT", "Default: the id.")] = None,
    variant: Annotated[str | None, option("TEXT", "Such as 8B.")] = None,
    billions: Annotated[float | None, option("NUMBER", "Parameters, in billions.")] = None,
    description: Description = None,
    field: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Register a model."""
    values = {"name": name, "variant": variant, "parameter_size_in_billions": billions, "description": description}
    _register(ledger, "model_info", key, values, field, as_json, defaults={"name": key, "variant": ""})


@app.command(epilog=example("register hardware a3mega --chip H100"))
@with_options
def hardware(
    ledger: Ledger,
    key: IdArgument = None,
    chip: Annotated[
        str | None,
        option("NAME", "Built in: A100, H100, H100 PCIe, H200, B200, TPU v4, v5e, v5p, v6e. Default: the id."),
    ] = None,
    tflops: Annotated[float | None, option("NUMBER", "A chip's dense BF16 peak, which MFU needs.")] = None,
    memory: Annotated[float | None, option("GB", "Of one chip.")] = None,
    chips_per_node: Annotated[int | None, option("COUNT", "How many chips one host has.")] = None,
    description: Description = None,
    field: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Register a kind of machine. A built-in chip brings its peak and memory."""
    facts: dict[str, Any] = {"chip_name": chip or key, "bf_16_tflops": None, "memory": None}
    if known := find_chip(chip or key):
        facts = {
            "chip_name": known.name,
            "bf_16_tflops": known.bf16_tflops,
            "memory": known.memory_gb,
            "hardware_type": "TPU" if known.is_tpu else "GPU",
            "provider_name": "Google" if known.is_tpu else "Nvidia",
        }
    values = {"bf_16_tflops": tflops, "memory": memory, "chips_per_node": chips_per_node, "description": description}
    blank = dict.fromkeys(["gcp_accelerator_name", "hardware_type", "provider_name"], "")
    row = _register(
        ledger, "hardware_info", key, values, field, as_json, defaults=blank | facts, reset=facts if chip else {}
    )
    if row and row.bf_16_tflops:
        print(f"MFU is measured against {row.bf_16_tflops:,} TFLOP/s a chip, for BF16.", file=sys.stderr)
    elif row:
        names = ", ".join(each.name for each in CHIPS)
        print(f"note: Its runs get no MFU until you pass --tflops, or --chip with one of: {names}.", file=sys.stderr)


@app.command(epilog=example("register software maxtext --framework JAX"))
@with_options
def software(
    ledger: Ledger,
    key: IdArgument = None,
    framework: Annotated[str | None, option("NAME", "Such as JAX or PyTorch.")] = None,
    trainer: Annotated[str | None, option("NAME", "Such as MaxText or torchtitan.")] = None,
    description: Description = None,
    field: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Register a software stack."""
    values = {"ml_framework": framework, "training_framework": trainer, "description": description}
    defaults = {"ml_framework": "", "training_framework": "", "os": ""}
    _register(ledger, "software_info", key, values, field, as_json, defaults=defaults)


@app.command(epilog=example("register storage scratch --product Lustre"))
@with_options
def storage(
    ledger: Ledger,
    key: IdArgument = None,
    product: Annotated[str | None, option("NAME", "Such as GCS or Lustre.")] = None,
    config: Annotated[str | None, option("JSON", "Its settings.")] = None,
    description: Description = None,
    field: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Register a storage system."""
    values = {"storage_product": product, "config": config, "description": description}
    _register(ledger, "storage_info", key, values, field, as_json, defaults={})


def _register(
    ledger: Ledger,
    table_name: str,
    key: str | None,
    values: dict[str, Any],
    fields: list[str] | None,
    as_json: bool,
    *,
    defaults: dict[str, Any],
    reset: dict[str, Any] | None = None,
) -> Any:
    """A new id starts from `defaults`. A known one keeps what is neither in `reset` nor given."""
    table = TABLES[table_name]
    given = {name: value for name, value in values.items() if value is not None} | pairs(fields, "--set")
    for name in given.keys() - table.columns.keys():
        raise UsageError(f"{table.name} has no column {name!r}.{did_you_mean(name, table.columns)}")
    if key is None:
        if given or reset:
            raise UsageError(f"Name the id to register: tensorway runs register {table.noun} ID")
        with queries_of(ledger).database.without_creating():
            registered = ledger.query(table.row_type)
        if as_json:
            print_json([table.as_dict(row) for row in registered])
            return None
        names = [name for name in table.columns if not name.startswith("update_")]
        rows = [[plain(getattr(row, name) or "") for name in names] for row in registered]
        used = [index for index in range(len(names)) if index == 0 or any(row[index] for row in rows)]
        print_table([[row[index] for index in used] for row in (names, *rows)], text_columns=len(used))
        return None

    known = ledger.query(table.row_type, **{table.key: key})
    start = table.values(known[0]) if known else defaults
    row = table.make({**start, **(reset or {}), "update_person_ldap": None, **given, table.key: key})
    row.update_timestamp = None
    print(ledger.write([row]), file=sys.stderr)
    [stored] = ledger.query(table.row_type, **{table.key: key})
    if as_json:
        print_json(table.as_dict(stored))
    return stored
