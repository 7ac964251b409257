settings: {gpushareUnit: MiB}
nodes:
  - name: node-2
    cards:
      - {model: Quadro P620, memory: 1997Mi}
      - {model: GeForce GTX 1060 6GB, memory: 6072Mi}
