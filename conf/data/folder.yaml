name: folder
root: ???       # holds <class>/ folders, or train/<class>/ with val/ and test/ if you have them
size: null      # a side or [height,width]; null takes the images' usual size, at most 224
channels: 3
