# @package metrics.largest_gap
_target_: own_protocol.compute_largest_gap
