"""Turns CLINC150 (Larson et al., 2019; CC BY 3.0) into the files of one choice among its 10 domains.

python scripts/clinc150.py data_full.json domains.json FOLDER
rekindle calibrate FOLDER/questions.json FOLDER/val.csv --test FOLDER/test.csv
"""

import argparse
import csv
import json
import random
from pathlib import Path

# Chosen for SmolLM2-1.7B, by log loss on 119 rows of the validation split.
NAMES = {
    "auto_and_commute": "gas or traffic",
    "banking": "account",
    "credit_cards": "credit card",
    "home": "to-do list",
    "kitchen_and_dining": "restaurant or food",
    "meta": "voice",
    "small_talk": "yourself",
    "travel": "international travel",
    "utility": "alarm or math",
    "work": "employment",
}
ROWS = {"val": 100, "test": 500}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the splits, each a list of [text, intent]")
    parser.add_argument("domains", type=Path, help="the intents of each domain")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--domain-names", action="store_true", help="call the domains what the data set calls them")
    parser.add_argument(
        "--letters", action="store_true", help="label the options A to J, with their names as descriptions"
    )
    args = parser.parse_args()
    splits, domains = (json.loads(path.read_text(encoding="utf-8")) for path in (args.data, args.domains))
    names = {domain: domain.replace("_", " ") for domain in NAMES} if args.domain_names else NAMES
    letters = dict(zip(sorted(names, key=names.__getitem__), "ABCDEFGHIJ", strict=True))
    options = letters if args.letters else names
    labels = {intent: options[domain] for domain, intents in domains.items() for intent in intents}

    args.folder.mkdir(parents=True, exist_ok=True)
    criteria = {option: names[domain] if args.letters else None for domain, option in options.items()}
    question = {"type": "choice", "instructions": "What is the topic of this message?", "criteria": criteria}
    (args.folder / "questions.json").write_text(json.dumps({"domain": question}, indent=2) + "\n")
    for split, count in ROWS.items():
        rows = [(text, labels[intent]) for text, intent in random.Random(1).sample(splits[split], count)]
        with (args.folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "domain"), *rows])


if __name__ == "__main__":
    main()
