nodes:
  - name: node-4
    cards:
      - {model: Tesla T4, memory: 15360Mi, count: 2}
