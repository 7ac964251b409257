# k3s, on nodes that had NVIDIA's driver and container toolkit when it started. It then makes the
# runtime classes itself.
runtimeClassName: nvidia
otherRuntimeClasses: [nvidia, nvidia-cdi, nvidia-experimental]
# Start k3s on each GPU node with --node-label nvidia.com/gpu.present=true.
nodeSelector: {nvidia.com/gpu.present: "true"}
