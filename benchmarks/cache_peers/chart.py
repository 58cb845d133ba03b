"""Draws the figures as SVG: a row for each subject, and a panel for each batch."""

from collections.abc import Iterator, Sequence

from tensorway.bench.figure import Figure

_GROUPS = {
    "Shared memory": {"tensorway-shm": "Tensorway", "mooncake-shm": "Mooncake", "yuanrong-shm": "openYuanrong"},
    "TCP on loopback": {
        "tensorway-tcp": "Tensorway",
        "mooncake-tcp": "Mooncake",
        "valkey-warm-tcp": "Valkey, redis-py",
        "valkey-bare-tcp": "Valkey, bare socket",
    },
}
_COLOURS = {True: {"get": "#0b5cad", "put": "#7db4ea"}, False: {"get": "#59636e", "put": "#b7bfc7"}}
_LABELS, _PANEL, _BAR, _ROW, _HEADING, _TOP = 140, 118, 78, 30, 26, 50


def draw(figures: Sequence[Figure], batches: Sequence[str]) -> str:
    """A batch of one value is drawn as its median time, and the others as speeds."""
    found = {(figure.case, figure.subject, figure.operation): figure for figure in figures}
    subjects = [subject for group in _GROUPS.values() for subject in group]
    if missing := [batch for batch in batches if any((batch, subject, "get") not in found for subject in subjects)]:
        raise SystemExit(f"The chart needs every subject on {', '.join(missing)} too. Measure those first.")

    parts, y = [], _TOP
    for column, batch in enumerate(batches):
        x = _LABELS + column * _PANEL
        unit = "µs, less is better" if _is_single(batch) else "GB/s, paged" if batch.count("x") > 1 else "GB/s"
        parts += [_text(x, 22, batch.replace(" x ", " &#215; "), size=12, bold=True), _text(x, 38, unit, size=11)]
    for x, call in ((12, "get"), (66, "put")):
        parts += [_bar(x, 13, 12, _COLOURS[False][call]), _text(x + 17, 22, call)]
    for title, group in _GROUPS.items():
        parts += [f'<path d="M12 {y}H{_LABELS + len(batches) * _PANEL}" stroke="#d1d9e0"/>']
        parts += [_text(12, y + 17, title, size=11)]
        y += _HEADING
        for subject, label in group.items():
            parts.append(_text(12, y + 16, label, bold=label == "Tensorway"))
            for column, batch in enumerate(batches):
                largest = max(_value(found[batch, other, call]) for other in group for call in ("get", "put"))
                pair = found[batch, subject, "get"], found[batch, subject, "put"]
                parts += _bars(_LABELS + column * _PANEL, y, pair, largest)
            y += _ROW
        y += 6

    width, height = _LABELS + len(batches) * _PANEL + 12, y + 4
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img" '
            'font-family="system-ui, sans-serif" fill="#1f2328">',
            "<title>Gets and puts of Tensorway, Mooncake, openYuanrong and Valkey</title>",
            f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _is_single(batch: str) -> bool:
    return batch.startswith("1 x ")


def _value(figure: Figure) -> float:
    return float(figure.details["p50_microseconds"]) if _is_single(figure.case) else figure.median


def _bars(x: int, y: int, pair: Sequence[Figure], largest: float) -> Iterator[str]:
    for number, figure in enumerate(pair):
        value, top = _value(figure), y + 12 * number
        length = max(value / largest * _BAR, 1)
        yield _bar(x, top, length, _COLOURS[figure.subject.startswith("tensorway")][figure.operation])
        yield _text(x + length + 4, top + 9, f"{value:.{0 if value >= 100 else 1 if value >= 1 else 2}f}", size=10)


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="11" fill="{colour}"/>'


def _text(x: float, y: float, text: str, *, size: int = 13, bold: bool = False) -> str:
    return f'<text x="{x:.0f}" y="{y}" font-size="{size}" font-weight="{600 if bold else 400}">{text}</text>'
