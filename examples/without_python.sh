#!/bin/sh
# Runs a brick's predict with IREE's own tool, and no Python.
#
#     sh examples/without_python.sh own_model.brick --input=@x.npy --output=@scores.npy
#
# Inputs have the dtypes and shapes of the recipe's first example, with any size in range on a free
# axis. Unlike Firebrick's runtime, this checks neither the file's checksums nor that the processor
# suits the module.
set -eu
brick=$1
shift
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# A brick is the length of its header, that JSON header, and the data.
length=$(($(od -An -N8 -tu8 "$brick")))
tail -c +9 "$brick" | head -c "$length" > "$work/header"
tail -c +$((9 + length)) "$brick" > "$work/data"

# The header gives each module's first byte and its end. TARGET chooses among several.
entry=$(grep -o "\"__firebrick__/module/${TARGET:-[^\"]*}\":{[^}]*" "$work/header" | head -n 1)
range=${entry:?the brick has no such module} && range=${range##*[}
start=${range%,*} && stop=${range#*,} && stop=${stop%]}
tail -c +$((start + 1)) "$work/data" | head -c $((stop - start)) > "$work/module.vmfb"

iree-run-module --device=local-task --task_worker_stack_size=1048576 \
    --module="$work/module.vmfb" --function=predict \
    --input="&$(($(wc -c < "$work/data")))xi8=@$work/data" "$@"
