# @package breaks.mean_first_moment
_target_: backflow.protocol.breaks.mean
parts: [first_moment]
