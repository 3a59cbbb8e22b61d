# @package breaks.swap
_target_: backflow.protocol.breaks.swap
parts: []
