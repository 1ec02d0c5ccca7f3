# The same packages as in pyproject.toml. The project itself runs from its checkout, uninstalled.
name: mtl-core
channels:
  - conda-forge
dependencies:
  - python=3.14  # Given a range or a wildcard, MLflow falls back to the caller's Python.
  - pip
  - pip:
      - click>=8.5.1
      - cryptography>=51.0.1
      - filelock>=4.7
      - fsspec>=2027.1
      - gitpython>=3.2.1,<3.3
      - huggingface-hub>=2.10
      - jinja2>=3.1.6
      - loky>=3.7
      - mlflow>=3.19,<4
      - numpy>=2.6
      - onnx>=1.24
      - onnxruntime>=1.32
      - onnxscript>=0.7.2
      - opencv-python-headless>=5.1.0.95
      - optuna>=5.1,<6
      - pandas>=3.1.2
      - pillow>=13.1
      - platformdirs>=4.16
      - psutil>=7.2.2
      - pyarrow>=26.0.1
      - pydantic>=2.14.4,<3
      - python-calamine>=0.12
      - pyyaml>=6.0.5
      - requests>=2.34.2
      - rich>=15
      - safetensors>=0.8
      - scipy>=1.18.1
      - sqlalchemy>=2.1.11
      - timm>=1.1,<2
      - torch>=2.16
      - torchvision>=0.29.2
      - urllib3>=2.8.1
