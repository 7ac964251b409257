nodes:
  - name: node-5
    cards:
      - {model: Tesla P100-PCIE-16GB, memory: 16384Mi, count: 4}
      - {model: Tesla V100-PCIE-32GB, memory: 32768Mi, count: 2}
      - {model: Quadro RTX 6000, memory: 24576Mi, count: 2}
