# @package breaks.mean
_target_: backflow.protocol.breaks.mean
parts: []
