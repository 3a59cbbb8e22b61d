# @package breaks.mean_second_moment
_target_: backflow.protocol.breaks.mean
parts: [second_moment]
