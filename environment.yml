# conda env create -f environment.yml && conda activate kernelscope && kernelscope report
name: kernelscope
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - cxx-compiler
  - click>=8.2
  - cloudpickle>=3
  - filelock>=3.12
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyter_client>=8
  - jupyterlab>=4
  - lazy-loader>=0.4
  - markupsafe>=2
  - matplotlib-base>=3.8
  - mistune>=3
  - nbclient>=0.10
  - nbformat>=5.9
  - numpy>=1.25
  - pandas>=2
  - papermill>=2.6
  - pillow>=10
  - platformdirs>=4
  - psutil>=6
  - pydantic>=2.7
  - python-xxhash>=3
  - pyyaml>=6
  - tqdm>=4.66
  - pip
  - pip:
      - . # kernelscope itself; everything that it needs is above
