#!/bin/sh
# The replication of docs/replication.md. Run it again to resume. Arguments are overrides for every step, as in
#   launch/replication.sh data_root=/data repeats=16
# The documented results need stage.clip=null.
set -ef # -f disables globbing, because the brackets are Hydra syntax
run_sweep() {
    python -m backflow.run -m experiment=paper probe.part=256 diagnostics=false workers=2 out=outputs/replication "$@"
}
strong='regime=resonant_strong break=[none,reset,mean]'
small=model=mobilenetv2,smallcnn
run_sweep $small $strong repeats=4 "$@"
run_sweep $small regime=standard,resonant_mid,orthogonal repeats=4 "$@"
run_sweep $small regime=negative repeats=2 "$@"

# The set-ups for which the pilot required more repeats.
run_sweep dataset=cifar100 model=mobilenetv2 $strong repeats=6 "$@"
run_sweep dataset=cifar100 model=mobilenetv2 regime=standard repeats=6 "$@"
run_sweep dataset=cifar100 model=smallcnn regime=standard,orthogonal repeats=11 "$@"

run_sweep dataset=imagenette model=vgg11,vit_b16,resnet18 $strong seeds=[0,1,2] repeats=2 "$@"
run_sweep model=mobilenetv2 regime=standard,resonant_strong,resonant_mid,orthogonal seeds=[0,1,2] repeats=2 \
    diagnostics=true aggregate=true "$@"
