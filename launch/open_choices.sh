#!/bin/sh
# Varies the settings that the paper does not specify, where docs/replication.md disagrees with it. Rerun to resume.
# Arguments are overrides for every step. Do not set `out`: it writes outputs/open_choices and outputs/fresh_seeds.
# The documented results need stage.clip=null.
set -ef # -f disables globbing, because the brackets are Hydra syntax
run_sweep() {
    python -m backflow.run -m regime=resonant_strong break=[none,reset] probe.part=256 diagnostics=false workers=2 "$@"
}
screening='repeats=2 out=outputs/open_choices'
all_arms="experiment=open_choices aggregate=false $screening"
run_sweep $all_arms dataset=imagenette model=mobilenetv2 +arms.no_dropout.model.dropout=0 "$@"
run_sweep $all_arms dataset=imagenette model=smallcnn +arms.batchnorm.model.batchnorm=true \
    '~arms.batch_statistics' '~arms.independent_dropout' "$@"
run_sweep $all_arms dataset=cifar100 model=mobilenetv2 '~arms.base_batch' "$@"
run_sweep $screening dataset=cifar100 model=smallcnn model.batchnorm=false,true regime=standard,orthogonal aggregate=true "$@"

# The settings that changed Δ on Imagenette, on seeds that were not used to select them.
validation='dataset=imagenette seeds=[10,11,12,13,14] repeats=4 out=outputs/fresh_seeds'
run_sweep $validation model=mobilenetv2 stage.batch_size=128,256 batchnorm=running,batch "$@"
run_sweep $validation model=smallcnn model.batchnorm=false,true aggregate=true "$@"
