# @package metrics.tv
_target_: backflow.protocol.divergences.tv
