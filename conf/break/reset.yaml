# @package breaks.reset
_target_: backflow.protocol.breaks.reset
parts: []
