# @package breaks.halve
_target_: own_protocol.scale_momentum
factor: 0.5
