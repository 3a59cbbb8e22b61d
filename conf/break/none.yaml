# @package breaks.none
_target_: backflow.protocol.breaks.none
parts: []
