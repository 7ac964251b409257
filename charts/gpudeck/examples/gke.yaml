# GKE Standard. GKE's images lack NVIDIA's container toolkit, so install the GPU Operator as NVIDIA
# describes for GKE, with devicePlugin.enabled=false.
runtimeClassName: nvidia
# Create the node pool with this label, which keeps GKE's own device plugin off it.
nodeSelector: {gke-no-default-nvidia-gpu-device-plugin: "true"}
# GKE taints its GPU pools.
toleratedTaints: [nvidia.com/gpu]
criticalPodsQuota: true
