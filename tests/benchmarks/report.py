"""Formats figures as Markdown, and puts them in their places in the docs."""

from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def publish(section, text):
    """Replace what stands between a section's two markers."""
    page = DOCS / "performance.md"
    marker = f"<!-- {section} -->\n"
    before, _, after = page.read_text().split(marker)
    page.write_text(f"{before}{marker}{text}{marker}{after}")


def table(header, rows):
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def seconds(value):
    return f"{value:.3f}" if value < 1 else f"{value:.2f}"


def megabytes(value):
    return f"{value / 1e6:.{0 if value >= 1e8 else 1 if value >= 1e6 else 3}f}"


def times(ratio):
    return f"{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 10 else 2}f}x"


COST_HEADER = ["Wall s", "Client CPU s", "Storage CPU s", "Traffic MB", "Peak MB"]


def cost_cells(cost, spread):
    wall = f"{seconds(cost.wall)} ±{spread:.0%}"
    cpu = map(seconds, (cost.client_cpu, cost.storage_cpu))
    return [wall, *cpu, megabytes(cost.bytes), f"{cost.peak_memory / 1e6:.0f}"]
