nodes:
  - name: node-6
    cards:
      - {model: NVIDIA H100 80GB HBM3, memory: 81559Mi, count: 3}
