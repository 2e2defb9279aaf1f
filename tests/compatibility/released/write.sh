#!/usr/bin/env bash
# How the files beside this one were written. They stand for what users have on disk, so they are never written anew.
# Usage: write.sh RELEASE FIRST_FORMAT, which are the unpacked commits d4776eb and ffd24e0.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) release=$1 first_format=$2
export CUDA_VISIBLE_DEVICES="" PYTHONDONTWRITEBYTECODE=1
use() { export PYTHONPATH=$1:$1/rules:$1/kernels; }
start_with() { find /tmp/project -mindepth 1 -delete && cp "$1" train.py; }
mkdir /tmp/project && cd /tmp/project && trap 'rm -r /tmp/project' EXIT
use "$release"

convert() {
    start_with "$here/scripts/$1/original.py"
    python -m autohalf convert train.py --write "${@:3}" > /dev/null
    cp train.py "$here/scripts/$1/$2.py"
}
convert language_model default
convert language_model fp16 --level O2 --dtype fp16
convert language_model plain --plain --dtype bf16
convert language_model ddp --ddp --dtype bf16
convert language_model fastest --level O3 --dtype bf16 --kernels autohalf --graphs --whole-step --overlap --compile blocks
convert penalty fp16 --dtype fp16
convert accelerate bf16 --dtype bf16
convert apex fp16 --dtype fp16 --level O2

convert language_model O3 --level O3 --dtype bf16
AUTOHALF_REPORT=1 python train.py
cp checkpoint.pt "$here/checkpoint_O3.pt"

start_with "$here/pickles/write.py" && cp "$here/pickles/pickled_parts.py" .
python train.py
cp ./*.pt expected.json "$here/pickles"

# Trials' plans and logs are left out: nothing reads them again, and they name the machine's folders.
study() {
    start_with "$here/studies/train.py"
    python -m autohalf tune train.py --trials 2 --dtype bf16 --allow-unprotected "${@:2}" > /dev/null
    if [ "$1" = database ]; then
        gzip -9n < shared.db > "$here/studies/format_2.db.gz"
    else
        mkdir -p "$here/studies/$1"
        (cd .autohalf/studies/* && find . \( -name study.json -o -name identity.json -o -name trial.json -o -name best.diff \) \
            -exec cp --parents {} "$here/studies/$1" \;)
    fi
}
study format_2
study database --storage sqlite:///shared.db
use "$first_format"
study format_1

python - "$release" > "$here/public_names.txt" <<'END'
import ast, pathlib, sys

root = pathlib.Path(sys.argv[1])
for path in sorted(root.glob("autohalf/**/*.py")):
    parts = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
    definitions = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    if "runtime" not in parts and (names := [node.name for node in definitions if not node.name.startswith("_")]):
        print(".".join(parts), *names)
END
