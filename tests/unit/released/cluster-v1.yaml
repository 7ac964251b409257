v: 1
settings: {gpushareUnit: MiB, volcanoMemoryFactor: 10, dialects: [gpushare, volcano]}
nodes:
  - name: gpu-a
    count: 2
    cpu: 32
    memory: 128Gi
    pods: 60
    labels: {zone: a}
    cards:
      - {model: Quadro P620, memory: 1997Mi}
      - {model: Tesla T4, memory: 15360Mi, reserved: 450Mi, count: 2, linkGroup: 0, numaNode: 1}
