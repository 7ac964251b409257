# For Cluster Autoscaler, with two node groups whose templates have these labels and this taint.
# Use it together with your cloud's file.

toleratedTaints: [nvidia.com/gpu]
nodeShapes:
  - name: t4
    labels: {pool: t4}
    taints: [{key: nvidia.com/gpu, value: present}]
    cpu: 47
    memory: 180Gi
    cards: [{model: Tesla T4, memory: 15360Mi, count: 4}]
    maxNodes: 10
    price: 4
  - name: a100
    labels: {pool: a100}
    taints: [{key: nvidia.com/gpu, value: present}]
    cpu: 94
    memory: 1100Gi
    cards: [{model: NVIDIA A100-SXM4-40GB, memory: 40Gi, count: 8}]
    resources: {vpc.amazonaws.com/efa: 4}
    maxNodes: 2
    price: 30
defrag:
  movesPerHour: 10
