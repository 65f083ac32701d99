"""The CSV of training runs. Rows are only appended, so several benchmarks can share a file.

python -m benchmarks.training.run_table FILE.csv [--seeds 2 3 4] [--reference ARM]   prints the summary of a file
"""

import argparse
import csv
import sys
from pathlib import Path
from statistics import fmean, stdev

REQUIRED_COLUMNS = ("dataset", "arm", "seed", "img_size", "epochs")
# Runs are comparable if they agree in these columns.
SETTING_COLUMNS = ("img_size", "epochs", "weights", "hyp", "trainer", "tile_size", "nominal_batch_size", "single_cls")
RESULT_COLUMNS = ("device", "fitness", "bpr", "aat", "resolved", "anchors", "map50", "map50_95", "truncated_targets")
COLUMNS = tuple(dict.fromkeys([*REQUIRED_COLUMNS, *SETTING_COLUMNS, *RESULT_COLUMNS]))
DEFAULT_TRAINER = "train.py"  # also applies to rows that predate the trainer column


def make_setting(**values):
    """Return all SETTING_COLUMNS as strings, with defaults for the values that are missing or empty."""
    setting = {column: "" if values.get(column) is None else str(values[column]) for column in SETTING_COLUMNS}
    return {**setting, "trainer": setting["trainer"] or DEFAULT_TRAINER}


def read_table(path):
    """Return the header and the rows."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        return reader.fieldnames or [], list(reader)


def require_columns(path, header):
    if not set(REQUIRED_COLUMNS) <= set(header):
        columns = ", ".join(REQUIRED_COLUMNS)
        sys.exit(f"{path} is not a table of runs: its first line lacks the comma-separated columns {columns}")


def prepare_file(path):
    """Create the file or add its missing columns, and exit if it is not a table of runs."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    header, rows = read_table(path)
    if path.stat().st_size:
        require_columns(path, header)
    if set(COLUMNS) <= set(header) and path.read_bytes().endswith(b"\n"):
        return
    temporary_path = path.with_name(f"{path.name}.new")
    with open(temporary_path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys([*header, *COLUMNS])), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    temporary_path.replace(path)


def find_rows(path, key):
    return [row for row in read_table(path)[1] if key.items() <= {**row, **get_setting(row)}.items()]


def get_setting(row):
    return make_setting(**{column: row.get(column) for column in SETTING_COLUMNS})


def append_row(path, row):
    with open(path, "a", newline="", encoding="utf-8") as file:
        csv.DictWriter(file, read_table(path)[0], lineterminator="\n").writerow(row)


def group_rows(rows, get_key):
    groups = {}
    for row in rows:
        groups.setdefault(get_key(row), []).append(row)
    return groups


def format_mean(values, number_format):
    """Format the mean of `values` and, if there are several, the half-width of its 95% t interval."""
    from scipy.stats import t

    values = list(values)
    text = f"{fmean(values):+{number_format}}"
    if len(values) > 1:
        text += f" ± {t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5:{number_format}}"
    return text


def summarize_dataset(rows, reference):
    """Return the table's lines, and {arm: {seed: difference of `reference` / the arm's mean mAP50-95}}."""
    arms = {
        arm: {row["seed"]: (float(row["map50"]), float(row["map50_95"])) for row in arm_rows}
        for arm, arm_rows in group_rows(rows, lambda row: row["arm"]).items()
    }
    lines = [f"{'arm':16}{'seeds':>6}{'mAP50':>8}{'mAP50-95':>10}  {reference} minus this, mAP50-95"]
    reference_runs = arms.get(reference, {})
    relative_differences = {}
    for arm, runs in arms.items():
        map50, map50_95 = map(fmean, zip(*runs.values()))
        line = f"{arm:16}{len(runs):6}{map50:8.3f}{map50_95:10.3f}"
        common_seeds = [seed for seed in runs if seed in reference_runs]
        differences = {seed: reference_runs[seed][1] - runs[seed][1] for seed in common_seeds}
        if differences and arm != reference:
            line += f"  {format_mean(differences.values(), '.3f')}"
            if baseline := fmean(runs[seed][1] for seed in differences):
                relative_differences[arm] = {seed: difference / baseline for seed, difference in differences.items()}
                line += f"  {format_mean(relative_differences[arm].values(), '.1%')}"
        lines.append(line)
    return lines, relative_differences


def summarize_setting(rows, reference):
    """Return one table per dataset, then the mean relative difference from each arm over the datasets that have it."""
    lines = []
    differences_by_arm = {}
    for dataset, dataset_rows in group_rows(rows, lambda row: row["dataset"]).items():
        table, relative_differences = summarize_dataset(dataset_rows, reference)
        lines += ["", dataset, *table]
        for arm, differences in relative_differences.items():
            differences_by_arm.setdefault(arm, []).append(differences)
    for arm, datasets in differences_by_arm.items():
        if len(datasets) > 1:
            mean = fmean(fmean(differences.values()) for differences in datasets)
            line = f"mean relative difference of {reference} from {arm} over {len(datasets)} datasets: {mean:+.1%}"
            seeds = set.intersection(*map(set, datasets))
            if len(seeds) > 1:
                seed_means = [fmean(differences[seed] for differences in datasets) for seed in seeds]
                line += f" ({format_mean(seed_means, '.1%')} on the {len(seeds)} common seeds)"
            lines.append(line)
    return lines


def format_summary(rows, reference="ours"):
    """For each setting and dataset: each arm's mean mAP, and the difference of `reference` from it, paired by seed."""
    rows = [row for row in rows if row.get("map50") and row.get("map50_95")]
    sections = []
    for setting, setting_rows in group_rows(rows, lambda row: tuple(get_setting(row).items())).items():
        title = ", ".join(f"{column} {value}" for column, value in setting if value)
        sections.append("\n".join([title, *summarize_setting(setting_rows, reference)]))
    return "\n\n".join(sections)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--seeds", nargs="+", help="default: all")
    parser.add_argument("--reference", default="ours", help="the arm compared with the others (default: ours)")
    args = parser.parse_args(argv)
    rows = []
    for path in args.files:
        header, file_rows = read_table(path)
        require_columns(path, header)
        rows += [row for row in file_rows if not args.seeds or row["seed"] in args.seeds]
    print(format_summary(rows, args.reference))


if __name__ == "__main__":
    main()
