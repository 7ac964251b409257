# A NodePool for charts/gpudeck/examples/karpenter.yaml, on AWS.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: gpu}
spec:
  template:
    metadata:
      labels: {nvidia.com/gpu.present: "true"}
    spec:
      # An EC2NodeClass of your own, with an NVIDIA image.
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: gpu}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [g4dn.12xlarge]}
      taints:
        - {key: nvidia.com/gpu, value: present, effect: NoSchedule}
      # Karpenter drains a node that expires, whether or not its pods fit elsewhere.
      expireAfter: Never
  disruption:
    consolidationPolicy: WhenEmpty
    consolidateAfter: 5m
