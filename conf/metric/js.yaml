# @package metrics.js
_target_: backflow.protocol.divergences.js
