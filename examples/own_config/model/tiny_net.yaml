_target_: own_model.build_tiny_net
width: 16
