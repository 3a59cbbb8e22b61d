# @package metrics.hellinger
_target_: backflow.protocol.divergences.hellinger
