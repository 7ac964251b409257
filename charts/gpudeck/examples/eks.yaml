# EKS with the AL2023 NVIDIA image, and without NVIDIA's device plugin, which eksctl installs unless
# it is given --install-nvidia-plugin=false.

# NVIDIA's runtime is the default there.
hideCards: true
# The image sets this label from Kubernetes 1.35. Before that, put it on the node group.
nodeSelector: {nvidia.com/gpu.present: "true"}
toleratedTaints: [nvidia.com/gpu]

# With an overlay network such as Calico's or Cilium's, the API server cannot reach pods:
# scheduler:
#   hostNetwork: true
