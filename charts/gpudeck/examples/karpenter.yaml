# For Karpenter, with the NodePool of docs/karpenter.yaml. Use it together with your cloud's file.

toleratedTaints: [nvidia.com/gpu]
nodeShapes:
  - name: t4
    # Without the instance type, Karpenter would take the NodePool's cheapest.
    labels: {karpenter.sh/nodepool: gpu, node.kubernetes.io/instance-type: g4dn.12xlarge}
    taints: [{key: nvidia.com/gpu, value: present}]
    cpu: 47
    memory: 180Gi
    cards: [{model: Tesla T4, memory: 15360Mi, count: 4}]
    maxNodes: 10
defrag:
  movesPerHour: 10
