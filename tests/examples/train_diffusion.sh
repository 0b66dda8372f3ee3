#!/usr/bin/env bash
# Usage: train_diffusion.sh PROGRAM
set -euo pipefail
program=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

train() { "$program" --batch 4 --sample-steps 1 "$@" | tee log; }
loss_at() { awk -v step="$1" '$1 == "step" && $2 == step { print $4 }' log; }
less() { awk "BEGIN { exit !($1 < $2) }"; }

train --steps 60 --export base.safetensors
less "$(loss_at 60)" "$(loss_at 1) / 4"
untrained=$(loss_at 1)
[[ $(head -c 4 samples.png | tail -c 3) == PNG ]]

# A run that is killed goes on to the same weights and samples, at another stage too.
flags=(--steps 40 --train-encoder --ema 0.9 --adam8bit --save-every 5)
train "${flags[@]}" --checkpoint whole --export whole.safetensors --samples whole.png
flags+=(--checkpoint broken --export broken.safetensors --samples broken.png)
"$program" --batch 4 "${flags[@]}" >/dev/null &
until compgen -G 'broken/step-*' >/dev/null; do kill -0 $! && sleep 0.01; done
kill -KILL $!
if wait $!; then exit 1; fi
train "${flags[@]}" --stage 1 | grep resumed
cmp whole.safetensors broken.safetensors
cmp whole.png broken.png

# An empty micro-batch changes nothing.
train --steps 3 --ranks 1
whole=$(loss_at 3)
train --steps 3 --ranks 3 --accumulation 2
less "($(loss_at 3) - $whole) ^ 2" "1e-4 ^ 2"

# LoRA starts exactly where the base ended.
echo '{"fp16": {"enabled": true}, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}' >config
train --steps 1 --init base.safetensors --config config | grep 'stage 2, fp16'
base=$(loss_at 1)
less "$base" "$untrained / 2"
train --steps 2 --init base.safetensors --config config --lora 2 --export lora.safetensors
[[ $(loss_at 1) == "$base" ]]
less "$(wc -c <lora.safetensors)" "$(wc -c <base.safetensors) / 10"
if "$program" --init lora.safetensors --lora 2 2>log; then exit 1; fi
grep 'has no encoder' log
