# NVIDIA's GPU Operator 26.7 or later, installed with devicePlugin.enabled=false.
runtimeClassName: nvidia
nodeSelector: {nvidia.com/gpu.present: "true"}
toleratedTaints: [nvidia.com/gpu]
# The Operator's own namespace.
trustedNamespaces: [gpu-operator]
agent:
  # The Operator then waits for the agent to stop before it unloads the driver. Earlier Operators
  # do not set this label, so leave it out there.
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}

# Before 25.10, or with cdi.enabled=false, the Operator makes NVIDIA's runtime the default. Then leave
# runtimeClassName out, and gpudeck hides the cards from other pods.
